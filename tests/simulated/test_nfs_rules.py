"""The simulated NFS client is as forgetful, and as slow to learn, as a real one."""

import os

import pytest
import torch

from tests.simulated import nfs
from tests.support.ranks import run_ranks


def on_a_node(function):
    run_ranks(function, 1).assert_succeeded()


def write_elsewhere(path, text):
    with nfs.server.file(path, "w") as stream:
        stream.write(text)


@pytest.mark.parametrize("renew", ["list", "open", "mkdir"])
def test_a_name_stays_missing_until_its_folder_is_asked_about(tmp_path, renew):
    folder = tmp_path / "folder"
    folder.mkdir()

    def run():
        nfs.mount(tmp_path)
        assert not (folder / "new").exists()
        write_elsewhere(folder / "new", "text")
        assert folder.is_dir() and not (folder / "new").exists()
        with pytest.raises(FileNotFoundError):
            torch.load(folder / "new")
        {"list": os.listdir, "open": lambda path: os.open(path, 0), "mkdir": lambda path: os.mkdir(path / "x")}[renew](
            folder
        )
        assert (folder / "new").read_text() == "text"

    on_a_node(run)


def test_only_opening_a_file_renews_its_size(tmp_path):
    def run():
        (path := tmp_path / "file").touch()
        nfs.mount(tmp_path)
        assert path.stat().st_size == 0
        write_elsewhere(path, "text")
        assert path.stat().st_size == 0
        assert path.read_text() == "text" and path.stat().st_size == 4

    on_a_node(run)


def test_a_handle_outlives_another_nodes_rename_and_a_rename_may_report_an_error_although_done(tmp_path):
    def run():
        (tmp_path / "first").mkdir()
        (tmp_path / "file").touch()
        nfs.mount(tmp_path, loses_replies=True)
        assert (tmp_path / "first").is_dir()
        nfs.server.rename(tmp_path / "first", tmp_path / "second")
        with pytest.raises(FileNotFoundError):
            (tmp_path / "file").rename(tmp_path / "first/file")

    on_a_node(run)
    assert (tmp_path / "second/file").exists()
