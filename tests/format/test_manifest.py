"""The manifest and its indexes as untrusted input. Edits here come with valid checksums, to get past those."""

import json
import os
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.checkpoint.folder import Checkpoint
from accelerate_fsdp2_ext.format import manifest
from accelerate_fsdp2_ext.fs.overwrite import _OBSOLETE, INCOMING

MANIFEST, INDEX = "fsdp2_ext_manifest.json", "fsdp2_ext/state/rank0.json"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    ext.save_checkpoint({"w": torch.ones(3, 2), "more": {"pair": (1, torch.zeros(())), 2: b"x"}}, folder)
    return folder


def compact(value):
    return json.dumps(value, separators=(",", ":")).encode()


def forge(original, folder, edit):
    """`edit(body, index)` changes the two in place."""
    shutil.copytree(original, folder, dirs_exist_ok=True)
    envelope, index = (json.loads((folder / name).read_text()) for name in (MANIFEST, INDEX))
    body = envelope["checkpoint"]
    entry = body["files"][INDEX]
    edit(body, index)
    (folder / INDEX).write_bytes(compact(index))
    entry[:2] = len(compact(index)), manifest.checksum(compact(index))
    (folder / MANIFEST).write_bytes(compact({**envelope, "checksum": manifest.checksum(compact(body))}))
    return folder


def read_everything(folder):
    checkpoint = Checkpoint(folder)
    for check in checkpoint.checks(lambda file: True, checksums=True):
        check.run()
    for name in checkpoint.part_names():
        stored = checkpoint.part(name, 0)
        stored.read_whole(stored.tensors)


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield node, key
        yield from places(child)


nonsense = st.recursive(
    st.sampled_from(
        [None, True, -1, 0, 1, 7, 2**40, 2**70, 1.5, "", "..", "/etc/hostname", "w", "float32", "S0", "state", "qint8"]
    ),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                ["$ref", "$tuple", "$tensor", "$numpy", "$bound", "$dict", "$allowed", "$deque", "$x", "w"]
            ),
            inner,
            max_size=1,
        )
    ),
    max_leaves=4,
)


@settings(max_examples=600)
@given(st.data())
def test_fuzzed_fields_give_a_checkpoint_error_or_nothing(original, tmp_path_factory, data):
    def edit(body, index):
        node, key = data.draw(
            st.sampled_from(
                [*places(body["parts"]), *places(body["files"]), *places(index), *((body, key) for key in body)]
            )
        )
        node[key] = data.draw(nonsense)

    try:
        read_everything(forge(original, tmp_path_factory.getbasetemp() / "fuzzed", edit))
    except ext.CheckpointError as error:
        assert "fuzzed" in str(error) or "not allowed" in str(error)


@settings(max_examples=200)
@given(st.integers(0, 2000), st.integers(0, 20), st.binary(max_size=8))
def test_fuzzed_bytes_are_refused_or_mean_the_same(original, tmp_path_factory, start, length, replacement):
    folder, text = tmp_path_factory.getbasetemp() / "bytes", (original / MANIFEST).read_bytes()
    folder.mkdir(exist_ok=True)
    start %= len(text)
    (folder / MANIFEST).write_bytes(text[:start] + replacement + text[start + length :])
    try:
        assert Checkpoint(folder).manifest == Checkpoint(original).manifest
    except ext.CheckpointError as error:
        assert MANIFEST in str(error)


def nest(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("edit", "text"),
    [
        (lambda body, index: body["files"].update({"../outside": [0, "0", 0]}), "outside the checkpoint"),
        (lambda body, index: body["files"].update({"/etc/hostname": [0, "0", 0]}), "outside the checkpoint"),
        (lambda body, index: index["shared"].update(name="../outside"), "not in the manifest"),
        (
            lambda body, index: body["parts"]["state"]["catalog"]["tensors"].update(w=["float32", [2**40], "cpu"]),
            "larger than",
        ),
        (lambda body, index: index["shared"]["chunks"].update(w=[[[0, 0], [3, 2], 2**30, "0"]]), "cannot hold"),
        (lambda body, index: index["shared"]["chunks"].update(w=[[[0, 0], [2, 2], 0, "0"]]), "does not hold all of w"),
        (lambda body, index: body["parts"]["state"]["catalog"]["tree"].update(deep=nest(70)), "nested more than 64"),
    ],
)
def test_limits(original, tmp_path, edit, text):
    with pytest.raises(ext.CheckpointError, match=text):
        read_everything(forge(original, tmp_path, edit))


def test_a_huge_a_bottomless_and_a_newer_manifest(tmp_path):
    path = tmp_path / MANIFEST
    path.write_text('{"format": "accelerate-fsdp2-ext", "version": 2, "anything": []}')
    with pytest.raises(ext.CheckpointError, match="Upgrade accelerate-fsdp2-ext"):
        Checkpoint(tmp_path)
    path.write_text('{"format": "accelerate-fsdp2-ext", "version": 1, "checkpoint": ' + "[" * 10**6)
    with pytest.raises(ext.CheckpointError, match="is damaged"):
        Checkpoint(tmp_path)
    os.truncate(path, 2**36)
    with pytest.raises(ext.CheckpointError, match="past the limit"):
        Checkpoint(tmp_path)


def test_a_forged_interrupted_overwrite_cannot_delete_outside_its_folder(tmp_path):
    (tmp_path / "precious").touch()
    journal = tmp_path / "checkpoint" / INCOMING / _OBSOLETE
    journal.parent.mkdir(parents=True)
    (tmp_path / "checkpoint/link").symlink_to(tmp_path)
    for name in ("../precious", "link/precious"):
        journal.write_text(json.dumps([name]))
        with pytest.raises(ext.CheckpointError, match="outside"):
            Checkpoint(tmp_path / "checkpoint")
    assert (tmp_path / "precious").exists()
