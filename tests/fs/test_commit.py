import os

import torch

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.fs import workspace
from tests.support.files import files_below


def test_everything_is_on_the_disk_before_the_rename_and_the_rename_after_it(tmp_path, monkeypatch):
    events, fsync, rename = [], os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda descriptor: (events.append(os.fstat(descriptor).st_ino), fsync(descriptor)))
    monkeypatch.setattr(os, "rename", lambda *paths: (events.append("rename"), rename(*paths)))
    ext.save_checkpoint({"w": torch.ones(3)}, tmp_path / "new")
    commit = len(events) - 1 - events[::-1].index("rename")  # an earlier one tries out the filesystem
    assert {path.stat().st_ino for path in [tmp_path / "new", *(tmp_path / "new").rglob("*")]} <= set(events[:commit])
    assert events[commit + 1 :] == [tmp_path.stat().st_ino]


def test_the_working_directory_and_a_symlink_can_be_overwritten(tmp_path, monkeypatch):
    (tmp_path / "real").mkdir()
    (tmp_path / "latest").symlink_to("real")
    monkeypatch.chdir(tmp_path / "real")
    for value, path in enumerate([".", tmp_path / "latest"]):
        ext.save_checkpoint({"value": value}, path)
        assert ext.load_checkpoint({"value": None}, ".") == {"value": value}
    assert (tmp_path / "latest").is_symlink() and not any("_fsdp2_ext" in file for file in files_below(tmp_path))


def test_another_jobs_staging_folder_is_spared_until_it_is_abandoned(tmp_path):
    parent = workspace.owner().replace(str(os.getpid()), str(os.getppid()))
    owners = {"alive": parent, "elsewhere": "a.1", "old": "a.1"}
    alive, elsewhere, old = (tmp_path / workspace.name_of(owner, "other", name) for name, owner in owners.items())
    for folder in (alive, elsewhere, old):
        folder.mkdir()
    os.utime(old, (0, 0))
    ext.save_checkpoint({}, tmp_path / "mine")
    assert set(tmp_path.iterdir()) == {alive, elsewhere, tmp_path / "mine"}
