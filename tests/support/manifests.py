"""Making a checkpoint look as an earlier release wrote it."""

import json

import msgspec
import xxhash


def edit_manifest(folder, edit):
    path = folder / "fsdp2_ext_manifest.json"
    envelope = json.loads(path.read_text())
    edit(envelope["checkpoint"])
    envelope["checksum"] = xxhash.xxh3_64_hexdigest(msgspec.json.encode(envelope["checkpoint"]))
    path.write_bytes(msgspec.json.encode(envelope))
