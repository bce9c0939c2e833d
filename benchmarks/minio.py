"""A MinIO server on loopback, for the tests and the benchmarks."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

PROGRAM = shutil.which(
    "minio", path=os.pathsep.join([str(Path(__file__).parents[1] / ".venv/minio/bin"), *os.get_exec_path()])
)
USER, PASSWORD = "tester", "a-password-for-loopback"


@contextlib.contextmanager
def serving(folder):
    """Yields the environment in which a client finds it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [PROGRAM, "server", "--quiet", "--address", address, "--certs-dir", folder / "certs", folder / "data"]
    with subprocess.Popen(
        command, env={"HOME": str(folder), "PATH": os.defpath, **options}, stdout=subprocess.DEVNULL
    ) as server:
        try:
            _wait_until_ready(f"http://{address}", server)
            yield {
                "AWS_ENDPOINT_URL": f"http://{address}",
                "AWS_ACCESS_KEY_ID": USER,
                "AWS_SECRET_ACCESS_KEY": PASSWORD,
                "AWS_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
            }
        finally:
            server.kill()


def _wait_until_ready(endpoint, server):
    deadline, opener = time.monotonic() + 60, urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), opener.open(f"{endpoint}/minio/health/cluster", timeout=5):
            return
        time.sleep(0.1)
    raise RuntimeError("MinIO did not start")


def client(environment):
    import boto3

    return boto3.client(
        "s3",
        endpoint_url=environment["AWS_ENDPOINT_URL"],
        aws_access_key_id=USER,
        aws_secret_access_key=PASSWORD,
        region_name=environment["AWS_REGION"],
    )
