"""Servers on loopback: moto's S3, and one of our own that can be slow or faulty.

Ours serves one folder in three ways: as a web server, as the hub, and as an S3 that is only read.
"""

import hashlib
import json
import os
import re
import shutil
import socket
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.remote.isolation import is_isolated

PAGE = 20
"""The entries in a page of the hub's listings."""


def _require_isolation():
    if not is_isolated():
        raise RuntimeError("Servers may only be started through run_isolated().")


def _files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


class Moto:
    """S3 with one bucket. `AWS_ENDPOINT_URL` must be set to `endpoint`."""

    def __init__(self):
        _require_isolation()
        import logging

        import s3fs
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        self._server.start()
        self.endpoint = "http://{}:{}".format(*self._server.get_host_and_port())
        self.fs = s3fs.S3FileSystem(endpoint_url=self.endpoint, use_listings_cache=False)
        self.fs.mkdir("moto")

    def url(self, name="data"):
        """A URL at which there is nothing yet."""
        return f"s3://moto/{uuid.uuid4().hex}/{name}"

    def put(self, path):
        """The URL of a copy of a file or a folder."""
        url = self.url(path.name)
        for file in _files(path) if path.is_dir() else [path]:
            name = f"{url}/{file.relative_to(path).as_posix()}".removesuffix("/.")
            self.fs.pipe_file(name, file.read_bytes())
        return url

    def close(self):
        self._server.stop()


class Request(NamedTuple):
    """`kind` is "api", "resolve" (the hub's look-up of a file) or "data"."""

    kind: str
    path: str
    headers: object
    size: int


class Server(ThreadingHTTPServer):
    """Serves `root`. `HF_ENDPOINT` must be set to `endpoint`.

    Attributes:
        latency: The seconds that each reply waits.
        faults: What to do to the next requests for data, each: a status, "drop", "cut" or "stall".
        broken: The name of a file for which it always answers 500.
        obeys_ranges: Whether it sends less than whole files.
        tags: Whether it states versions.
        token: What the hub, and a signed URL's `signature`, must be given.
        lease: Changing it expires the URLs that the hub has signed.
        log: Each `Request`.
        most_at_once: The most requests that were waiting at one time.
    """

    request_queue_size = 1024

    def __init__(self, root):
        _require_isolation()
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.endpoint = Path(root), f"http://127.0.0.1:{self.server_port}"
        self.commits, self.waiting = {}, set()
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def reset(self):
        self.latency, self.faults, self.obeys_ranges, self.tags = 0, [], True, True
        self.token, self.lease, self.log, self.most_at_once = None, 0, [], 0
        self.broken = None

    def put(self, path, scheme):
        """The URL of a file or a folder, which is linked. `scheme` is "http", "hf" or "s3".

        With "local" it is read by fsspec, as any file system that we know nothing about is.
        """
        if scheme == "local":
            return f"local://{path}"
        name = uuid.uuid4().hex
        if scheme == "hf":
            return self.commit(name, path)
        (self.root / name).symlink_to(path.parent)
        origin = "s3://bucket" if scheme == "s3" else f"{self.endpoint}/bucket"
        return f"{origin}/{name}/{path.name if scheme == 's3' else quote(path.name)}"

    def commit(self, name, path, copy=False):
        """Make a folder, or a file with its neighbours, the newest commit of a repository."""
        sha, folder = uuid.uuid4().hex + "0" * 8, path if path.is_dir() else path.parent
        shutil.copytree(folder, self.root / sha) if copy else (self.root / sha).symlink_to(folder)
        self.commits[name] = sha
        return f"hf://datasets/owner/{name}" + ("" if path.is_dir() else f"/{path.name}")

    def options(self, url):
        """The `storage_options` for one of its URLs."""
        return {"endpoint_url": self.endpoint} if url.startswith("s3") else None

    def sent(self):
        """The bytes of data that it has sent."""
        return sum(request.size for request in self.log if request.kind == "data")

    def count(self, kind):
        return sum(request.kind == kind for request in self.log)

    def handle_error(self, request, client_address):
        pass  # clients hang up on replies that they refuse

    def close(self):
        self.shutdown()
        self.server_close()


def _tag(path):
    status = path.stat()
    return hashlib.sha1(f"{status.st_size} {status.st_mtime_ns}".encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, 1 << 16

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        self.form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        self.query = {key: values[0] for key, values in parse_qs(url.query).items()}
        server.waiting.add(self)
        server.most_at_once = max(server.most_at_once, len(server.waiting))
        time.sleep(server.latency)
        server.waiting.discard(self)
        first, _, rest = url.path[1:].partition("/")
        if first in ("api", "datasets"):
            if server.token and self.headers["Authorization"] != f"Bearer {server.token}":
                return self._reply("api", 401)
            names = [unquote(name) for name in rest.removeprefix("datasets/").split("/")]
            return self._hub(*names[1:4], "/".join(names[4:]))
        if first == "cdn" and self.query.get("signature") != f"lease{server.lease}":
            return self._reply("data", 403)
        if first == "bucket" and "list-type" in self.query:
            return self._list_objects(self.query.get("prefix", ""))
        if first == "bucket" and server.token and self.query.get("signature") != server.token:
            return self._reply("data", 403)
        return self._file(server.root / unquote(rest))

    do_HEAD = do_POST = do_GET

    def _hub(self, name, verb, revision, path):
        server = self.server
        sha = server.commits.get(name) if revision == "main" else revision
        if sha is None or not (folder := server.root / sha).exists():
            return self._reply("api", 404)
        if verb == "revision":
            return self._json({"id": f"owner/{name}", "sha": sha})
        if verb == "paths-info":
            paths = (folder / name for name in self.form["paths"])
            return self._json([self._entry(folder, x) for x in paths if x.exists()])
        if not (folder / path).exists():
            return self._reply("api", 404)
        if verb == "resolve":  # another name for loopback stands for another host
            place = f"http://localhost:{server.server_port}/cdn/{sha}/{quote(path)}"
            return self._reply("resolve", 302, Location=f"{place}?signature=lease{server.lease}")
        entries, start = sorted((folder / path).rglob("*")), int(self.query.get("cursor", 0))
        following = f"{server.endpoint}{urlsplit(self.path).path}?cursor={start + PAGE}"
        link = {"Link": f'<{following}>; rel="next"'} if entries[start + PAGE :] else {}
        return self._json([self._entry(folder, x) for x in entries[start : start + PAGE]], **link)

    def _entry(self, folder, path):
        kind, name = "file" if path.is_file() else "directory", path.relative_to(folder).as_posix()
        return {"type": kind, "path": name, "oid": _tag(path), "size": path.stat().st_size}

    def _list_objects(self, prefix):
        folder = self.server.root / prefix
        entries = "".join(
            f"<Contents><Key>{escape(quote(prefix + x.relative_to(folder).as_posix()))}</Key>"
            f'<ETag>"{_tag(x)}"</ETag><Size>{x.stat().st_size}</Size></Contents>'
            for x in (_files(folder) if folder.is_dir() else [])
        )
        body = f"<ListBucketResult><EncodingType>url</EncodingType>{entries}</ListBucketResult>"
        self._reply("api", 200, body.encode())

    def _file(self, path):
        server = self.server
        if not path.is_file():
            return self._reply("api", 404)
        size = path.stat().st_size
        headers = {"ETag": f'"{_tag(path)}"'} if server.tags else {}
        if self.command == "HEAD":
            return self._reply("api", 200, **headers, **{"Content-Length": size})
        fault = next(iter(server.faults[:1]), 500 if path.name == server.broken else None)
        del server.faults[:1]
        if isinstance(fault, int):
            limit = {"RateLimit": '"resolvers";r=0;t=1'} if fault == 429 else {}
            return self._reply("data", fault, **limit)
        status, start, stop = 200, 0, size
        if server.obeys_ranges and (
            span := re.match(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        ):
            status, start, stop = 206, int(span[1]), min(int(span[2]) + 1, size)
            if start >= size:
                body = b"<Error><Code>InvalidRange</Code></Error>"
                return self._reply("data", 416, body, **{"Content-Range": f"bytes */{size}"})
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        with path.open("rb") as file:
            body = os.pread(file.fileno(), stop - start, start)
        if fault is None:
            return self._reply("data", status, body, **headers)
        if fault != "drop":
            self._reply(
                "data", status, body[: len(body) // 2], **headers, **{"Content-Length": len(body)}
            )
            self.wfile.flush()
        if fault == "stall":
            self.connection.recv(1)  # until the client gives up
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def _json(self, value, **headers):
        self._reply(
            "api",
            200,
            json.dumps(value).encode(),
            **headers,
            **{"Content-Type": "application/json"},
        )

    def _reply(self, kind, status, body=b"", **headers):
        self.server.log.append(Request(kind, self.path, self.headers, len(body)))
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
