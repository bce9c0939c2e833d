"""As much of Google Cloud Storage's API as gcsfuse uses, in memory and on loopback: `python bucket.py PORT`.

A POST to `/fail` makes the next copy or move fail whose destination matches the regular expression in its body.
"""

import base64
import functools
import itertools
import json
import re
import sys
import threading
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

NAME = "bucket"


class Refusal(Exception):
    pass


class Bucket:
    def __init__(self):
        self.objects, self.uploads, self.failing = {}, [], None
        self.generations, self.lock = itertools.count(time.time_ns() // 1000), threading.Lock()

    def find(self, name, generation=None):
        described, data = self.objects.get(name, (None, None))
        if described is None or generation not in (None, "0", described["generation"]):
            raise Refusal(404)
        return described, data

    def require(self, name, query, parameter="ifGenerationMatch"):
        generation = self.objects[name][0]["generation"] if name in self.objects else "0"
        if query.get(parameter, generation) != generation:
            raise Refusal(412)

    def put(self, name, data, query, metadata):
        self.require(name, query)
        now = datetime.now(UTC).isoformat()
        described = {"bucket": NAME, "name": name, "size": str(len(data)), "updated": now, "metadata": metadata or {}}
        described |= {"generation": str(next(self.generations)), "metageneration": "1"}
        self.objects[name] = described | {"crc32c": base64.b64encode(_crc32c(data).to_bytes(4, "big")).decode()}, data
        return self.objects[name][0]

    def list(self, query):
        prefix, items, prefixes = query.get("prefix", ""), [], set()
        for name in sorted(name for name in self.objects if name.startswith(prefix)):
            first, slash, rest = name[len(prefix) :].partition("/")
            is_below = slash and query.get("delimiter")
            if is_below:
                prefixes.add(f"{prefix}{first}/")
            if not is_below or (not rest and query.get("includeTrailingDelimiter") == "true"):
                items.append(self.objects[name][0])
        return {"items": items, "prefixes": sorted(prefixes)}

    def copy(self, source, verb, destination, query):
        if self.failing and re.search(self.failing, destination):
            self.failing = None
            raise Refusal(403)
        described, data = self.find(source, query.get("sourceGeneration"))
        self.require(source, query, "ifSourceGenerationMatch")
        copied = self.put(destination, data, query, described["metadata"])
        if verb == "rewriteTo":
            return {"done": True, "resource": copied}
        del self.objects[source]
        return copied

    def answer(self, method, path, query, headers, body):
        """The status, the headers and the body."""
        if path == "/fail":
            self.failing = body.decode()
            return 200, {}, {}
        if path.startswith("/upload/"):
            return self.upload(query, headers, body)
        if found := re.search(rf"/b/{NAME}/o/([^/]+)/(rewriteTo|moveTo)(?:/b/{NAME})?/o/([^/]+)$", path):
            return 200, {}, self.copy(*map(unquote, found.groups()), query)
        if path.endswith(f"/b/{NAME}/o"):
            return 200, {}, self.list(query)
        name = unquote(re.sub(rf"^(.*?/b/{NAME}/o/|/{NAME}/)", "", path))
        described, data = self.find(name, query.get("generation"))
        self.require(name, query)
        if method == "DELETE":
            del self.objects[name]
            return 204, {}, b""
        if method == "PATCH":
            described["metadata"] = described["metadata"] | json.loads(body).get("metadata", {})
            described["metageneration"] = str(int(described["metageneration"]) + 1)
        if query.get("alt") == "json":
            return 200, {}, described
        first, _, last = headers.get("Range", "=0-").partition("=")[2].partition("-")
        part = data[int(first) : int(last or len(data)) + 1]
        span = f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"
        return 206, {"Content-Range": span, "X-Goog-Generation": described["generation"]}, part

    def upload(self, query, headers, body):
        if query.get("uploadType") == "multipart":
            parts = body.split(b"--" + headers.get_boundary().encode())[1:3]
            text, data = (part.partition(b"\r\n\r\n")[2][:-2] for part in parts)
            described = json.loads(text)
        elif "session" not in query:
            self.uploads.append((json.loads(body), query, bytearray()))
            return 200, {"Location": f"http://{headers['Host']}/upload/?session={len(self.uploads) - 1}"}, {}
        else:
            described, query, data = self.uploads[int(query["session"])]
            data += body
            if headers["Content-Range"].endswith("/*"):
                return 200, {"X-Http-Status-Code-Override": "308"}, {}
        return 200, {}, self.put(described["name"], bytes(data), query, described.get("metadata"))


@functools.cache
def _remainder(byte):
    for _ in range(8):
        byte = byte >> 1 ^ 0x82F63B78 * (byte & 1)
    return byte


def _crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _remainder((crc ^ byte) & 255) ^ crc >> 8
    return crc ^ 0xFFFFFFFF


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, bucket = "HTTP/1.1", True, Bucket()

    def body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while not chunks or chunks[-1]:
            chunks.append(self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2])
        return b"".join(chunks)

    def serve(self):
        url, body = urlsplit(self.path), self.body()
        try:
            with self.bucket.lock:
                answer = self.bucket.answer(self.command, url.path, dict(parse_qsl(url.query)), self.headers, body)
        except Refusal as refusal:
            answer = refusal.args[0], {}, {"error": {"code": refusal.args[0], "message": "refused"}}
        status, headers, content = answer
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args):
        pass

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
