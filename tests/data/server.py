"""A folder on loopback, with range requests and as much of S3 and of Cloud Storage as jaxpar's clients use."""

import collections
import email.utils
import http.server
import re
import threading
import time
import urllib.parse
from xml.sax.saxutils import escape

from tests.storage.servers import s3_environment


class Server(http.server.ThreadingHTTPServer):
    """Each folder in `root` is a bucket.

    `sent` counts the bytes of files by suffix. Each of `faults` spoils one GET: a status, or "cut". Every GET fails
    until the time `down_until`. `answer(method, path)` may give a status for any request.
    """

    request_queue_size = 256

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.sent, self.faults, self.lock = collections.Counter(), [], threading.Lock()
        self.down_until, self.answer = 0, lambda method, path: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Killed clients drop their connections."""

    @property
    def bucket_environment(self):
        """With credentials given, no client asks a metadata address for them."""
        return s3_environment(self.url) | {
            **dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), self.url),
            **dict.fromkeys(("GCE_METADATA_ROOT", "GCE_METADATA_HOST", "GCE_METADATA_IP"), self.url[7:]),
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "emulator",
        }


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _serve(self):
        address, body = urllib.parse.urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name = re.sub(r"^/storage/v1/b(/[^/]+)/o", r"\1", address.path)  # TensorStore uses Google's JSON interface.
        path, query = self._file(name), dict(urllib.parse.parse_qsl(address.query))
        if status := self.server.answer(self.command, urllib.parse.unquote(name)):
            return self._answer(status)
        if self.command == "HEAD" and "signature" in query:
            return self._answer(403)
        with self.server.lock:
            if self.command == "PUT":
                answer = self._put(path, body)
            elif self.command == "DELETE":
                answer = (204, path.unlink() or b"") if path.is_file() else (404,)
            elif "list-type" in query:
                answer = (
                    (200, _listing(path, query.get("prefix", ""), "delimiter" in query)) if path.is_dir() else (404,)
                )
            else:
                answer = self._get(path) if path.is_file() else (404,)
        return self._answer(*answer)

    do_GET = do_HEAD = do_PUT = do_DELETE = _serve

    def _file(self, name):
        return self.server.root / urllib.parse.unquote(name).lstrip("/")

    def _put(self, path, body):
        if path.is_file() and (self.headers["If-None-Match"] or self.headers["x-goog-if-generation-match"]):
            return (412,)
        if source := self.headers["x-amz-copy-source"] or self.headers["x-goog-copy-source"]:
            if not self._file(source).is_file():
                return (404,)
            body = self._file(source).read_bytes()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(body)
        return 200, b"", _facts(path)

    def _get(self, path):
        fault = self.server.faults.pop(0) if self.server.faults and self.command == "GET" else None
        if isinstance(fault, int) or time.monotonic() < self.server.down_until:
            return (fault or 503,)
        headers, start, stop = _facts(path), 0, path.stat().st_size
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, size, stop = int(wanted[1]), stop, min(int(wanted[2] or stop) + 1, stop)
            if start >= size:
                return (416,)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(stop - start)
        if self.command == "GET" and stop > 1:  # The first byte alone is asked for to learn the size.
            self.server.sent[path.suffix[1:]] += len(body)
        return 206 if wanted else 200, body, headers, fault == "cut"

    def _answer(self, status, body=b"", headers=(), cut=False):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection = cut


def _facts(path):
    time = path.stat().st_mtime_ns
    return {
        "ETag": f'"{time}"',
        "x-goog-generation": time,
        "Last-Modified": email.utils.formatdate(time / 1e9, usegmt=True),
    }


def _listing(bucket, prefix, one_level):
    items = {}
    for path in sorted((bucket / prefix).rglob("*")):
        key = path.relative_to(bucket).as_posix()
        name, slash, _ = key.removeprefix(prefix).partition("/")
        if path.is_file() and one_level and slash:
            items[name] = f"<CommonPrefixes><Prefix>{escape(prefix + name)}/</Prefix></CommonPrefixes>"
        elif path.is_file():
            items[key] = (
                f"<Contents><Key>{escape(key)}</Key><Size>{path.stat().st_size}</Size><ETag>{_facts(path)['ETag']}</ETag>"
                "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
            )
    return f"<ListBucketResult>{''.join(sorted(items.values()))}</ListBucketResult>".encode()
