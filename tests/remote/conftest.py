import uuid

import pytest

from benchmarks import minio
from tests.support.buckets import Bucket, Proxy


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    if minio.PROGRAM is None:
        pytest.skip("needs MinIO; run `make minio`")
    with minio.serving(tmp_path_factory.mktemp("minio")) as environment:
        yield environment


@pytest.fixture
def bucket(server, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    return Bucket(server, uuid.uuid4().hex)


@pytest.fixture
def proxy(server, tmp_path):
    with Proxy(server, tmp_path / "proxy").running() as running:
        yield running
