import pytest

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext import settings


def test_configure_beats_the_environment_which_beats_the_default(monkeypatch):
    assert settings.current().strict
    monkeypatch.setenv("FSDP2_EXT_STRICT", " Off ")
    monkeypatch.setenv("FSDP2_EXT_MEMORY_BUDGET", "1.5 gb")
    monkeypatch.setenv("FSDP2_EXT_TIMEOUT", "10m")
    assert settings.current() == settings.Settings(strict=False, memory_budget=1_500_000_000, timeout=600)
    ext.configure(strict=True, memory_budget="2KiB", timeout=0.5)
    assert settings.current() == settings.Settings(memory_budget=2048, timeout=0.5)
    ext.configure(strict=None)
    assert not settings.current().strict


def test_bad_values_are_named_and_change_nothing(monkeypatch):
    with pytest.raises(TypeError, match="Unknown setting asynchronous"):
        ext.configure(asynchronous=True)
    for name, value in (
        ("checksums", "maybe"),
        ("memory_budget", "lots"),
        ("memory_budget", 0),
        ("timeout", -1),
        ("save_every", "3h50"),
        ("save_every", "slurm"),
        ("keep_every", "1k"),
        ("keep_every", 0),
        ("keep_every", 2.5),
        ("stop_after", True),
    ):
        with pytest.raises(ValueError, match=name):
            ext.configure(strict=False, **{name: value})
    assert settings.current() == settings.Settings()
    monkeypatch.setenv("FSDP2_EXT_LOAD_RNG", "2")
    with pytest.raises(ValueError, match="FSDP2_EXT_LOAD_RNG"):
        settings.current()


@pytest.mark.parametrize("text", ["3h50m", "3h 50m", " 3 Hours 50 minutes", "230m", "13800", 13800, "3H49M60S"])
def test_times_as_people_type_them(text):
    ext.configure(stop_after=text)
    assert settings.current().stop_after == 13800


def test_every_public_name_resolves():
    assert all(callable(getattr(ext, name)) for name in ext.__all__)
