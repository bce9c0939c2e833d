"""Looking into a bucket by another client than the package's, and a proxy in front of it that can misbehave."""

import contextlib
import functools
import http.client
import http.server
import multiprocessing
import os
import re
import threading
import time
import urllib.parse

from benchmarks import minio

from .ranks import until


@functools.cache
def _client(environment, pid):
    """One for each process, since a fork must not share its parent's connections."""
    return minio.client(dict(environment))


class Bucket:
    def __init__(self, environment, name):
        self.env, self.name = environment, name
        self.client.create_bucket(Bucket=name)

    @property
    def client(self):
        return _client(tuple(self.env.items()), os.getpid())

    def url(self, key):
        return f"s3://{self.name}/{key}"

    def mirror(self, key="my run"):
        return self.env | {"FSDP2_EXT_REMOTE": self.url(key)}

    def sizes(self, prefix="my run"):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=f"{prefix}/")
        return {each["Key"][len(prefix) + 1 :]: each["Size"] for page in pages for each in page.get("Contents", ())}

    def folders(self, prefix="my run"):
        return sorted({key.partition("/")[0] for key in self.sizes(prefix)})

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def write(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def flip(self, key):
        data = bytearray(self.read(key))
        data[len(data) // 2] ^= 1
        self.write(key, bytes(data))

    def download(self, prefix, folder):
        for name in self.sizes(prefix):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self.read(f"{prefix}/{name}"))
        return folder

    def copy(self, source, prefix):
        for name in self.sizes(source):
            self.write(f"{prefix}/{name}", self.read(f"{source}/{name}"))


class Proxy:
    """It runs in a process of its own, and is steered through files, so that ranks can steer it too.

    Its `mode` is "pass", "drop", "stall", "503", or "unconditional" as a store with no conditional writes. With
    "after N", it passes N more writes, and then stalls. With
    "hold N M ...", it passes one write at a time, and holds those of these numbers, from 0, until `release()`.

    "busy N" passes N writes, and answers all later requests with SlowDown. "once FAULT PATTERN" spoils the first answer
    to a request that matches, by "silence", or by a "stall" or a "cut" after its headers.
    "delay SECONDS" delays each PUT.
    """

    def __init__(self, environment, folder):
        folder.mkdir()
        self._mode, self._log, self.stalled = folder / "mode", folder / "log", folder / "stalled"
        self._upstream = environment["AWS_ENDPOINT_URL"].removeprefix("http://")
        self._writing = threading.Lock()
        self.set("pass")
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
        self._server.handle_error = lambda *_: None  # clients get killed
        self.env = environment | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._server.server_port}"}

    def set(self, mode):
        self._log.write_text("")
        self.stalled.unlink(missing_ok=True)
        self._mode.with_suffix(".new").write_text(mode)
        self._mode.with_suffix(".new").rename(self._mode)

    def release(self):
        self.stalled.unlink()

    def requests(self):
        """Since the last `set`: the method, the path, and the bytes of the answer."""
        return [
            (method, urllib.parse.unquote(path), int(size))
            for method, path, size, _ in map(str.split, self._log.read_text().splitlines())
        ]

    def bytes_put(self, suffix):
        lines = map(str.split, self._log.read_text().splitlines())
        return sum(int(size) for method, path, _, size in lines if method == "PUT" and path.endswith(suffix))

    def writes(self):
        return [each for each in self.requests() if each[0] not in ("GET", "HEAD")]

    @contextlib.contextmanager
    def running(self):
        process = multiprocessing.get_context("fork").Process(target=self._server.serve_forever)
        process.start()
        try:
            yield self
        finally:
            process.kill()
            process.join()
            self._server.server_close()

    def _handler(self):
        proxy = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def forward(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                mode, _, allowed = proxy._mode.read_text().partition(" ")
                writes = self.command not in ("GET", "HEAD")
                if mode == "once":
                    fault, _, pattern = allowed.partition(" ")
                    is_hit = re.search(pattern, f"{self.command} {self.path}") and not proxy.stalled.exists()
                    if is_hit:
                        proxy.stalled.touch()
                    self.relay(body, fault if is_hit else None)
                elif mode == "delay":
                    if self.command == "PUT":
                        proxy.stalled.touch()
                        time.sleep(float(allowed))
                    self.relay(body)
                elif mode == "busy":
                    with proxy._writing:
                        self.relay(body) if len(proxy.writes()) < int(allowed) else self.slow_down()
                elif mode == "hold" and writes:
                    with proxy._writing:
                        if str(len(proxy.writes())) in allowed.split():
                            proxy.stalled.touch()
                            until(lambda: not proxy.stalled.exists())
                        self.relay(body)
                elif mode == "stall" or (allowed and writes and len(proxy.writes()) >= int(allowed)):
                    proxy.stalled.touch()
                    time.sleep(30)
                elif mode == "unconditional" and self.command == "PUT" and "If-" in str(self.headers).title():
                    self.send_error(501, "Not Implemented")
                elif mode == "503":
                    self.send_error(503)
                elif mode != "drop":
                    self.relay(body)

            def slow_down(self):
                proxy.stalled.touch()
                self.send_response(503)
                self.end_headers()
                self.wfile.write(b"<Error><Code>SlowDown</Code></Error>")

            def relay(self, body, fault=None):
                connection = http.client.HTTPConnection(proxy._upstream)
                connection.request(self.command, self.path, body, dict(self.headers))
                answer = connection.getresponse()
                data = answer.read()
                with proxy._log.open("a") as log:
                    log.write(f"{self.command} {self.path} {len(data)} {len(body)}\n")
                if fault == "silence":
                    time.sleep(30)
                self.send_response_only(answer.status)
                for name, value in answer.getheaders():
                    if name.lower() not in ("transfer-encoding", "content-length", "connection"):
                        self.send_header(name, value)
                self.send_header("Content-Length", answer.getheader("Content-Length", str(len(data))))
                self.end_headers()
                self.wfile.write(data[: len(data) // 2] if fault else data)
                if fault == "stall":
                    time.sleep(30)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

            def log_message(self, *_):
                pass

        return Handler
