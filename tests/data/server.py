"""A folder on loopback, with range requests and as much of S3 and Cloud Storage as reading takes."""

import collections
import email.utils
import http.server
import json
import re
import threading
import urllib.parse


class Server(http.server.ThreadingHTTPServer):
    """`sent` counts the bytes of files by suffix. Each of `faults` spoils one GET: a status, or "cut"."""

    request_queue_size = 256

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.sent, self.faults, self.lock = collections.Counter(), [], threading.Lock()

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
        account = {"gcs_base_url": self.url, "disable_oauth": True, "client_email": "", "private_key": ""}
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
            "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps({**account, "private_key_id": ""}),
        }


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        address = urllib.parse.urlsplit(self.path)
        path, query = self.server.root / urllib.parse.unquote(address.path[1:]), urllib.parse.parse_qs(address.query)
        if "list-type" in query:
            return self._answer(200, _listing(path, query.get("prefix", [""])[0]), {})
        if not path.is_file():
            return self._answer(404, b"", {})
        with self.server.lock:
            fault = self.server.faults.pop(0) if self.server.faults and self.command == "GET" else None
        if isinstance(fault, int):
            return self._answer(fault, b"", {})
        facts = path.stat()
        headers = {
            "ETag": f'"{facts.st_mtime_ns}"',
            "Last-Modified": email.utils.formatdate(facts.st_mtime, usegmt=True),
        }
        start, stop = 0, facts.st_size
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            start, stop = int(wanted[1]), min(int(wanted[2]) + 1, stop)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{facts.st_size}"
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(stop - start)
        with self.server.lock:
            self.server.sent[path.suffix[1:]] += len(body) * (self.command == "GET")
        return self._answer(206 if wanted else 200, body, headers, cut=fault == "cut")

    def _answer(self, status, body, headers, cut=False):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection = cut


def _listing(bucket, prefix):
    entries = [
        f"<Contents><Key>{key}</Key><Size>{path.stat().st_size}</Size><ETag>&quot;{path.stat().st_mtime_ns}&quot;</ETag>"
        "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
        for path in sorted(bucket.rglob("*"))
        if path.is_file() and (key := path.relative_to(bucket).as_posix()).startswith(prefix)
    ]
    return f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode()
