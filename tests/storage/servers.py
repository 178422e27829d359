"""A real S3 server on loopback, and a relay in front of it that can fail."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

BUCKET = "runs"
KEY, SECRET = "dummy-key", "dummy-secret"
TOOLS = Path(os.environ.get("JAXPAR_TEST_TOOLS", Path(__file__).parents[2] / ".tools"))
WEED = shutil.which("weed", path=f"{TOOLS / 'seaweedfs' / 'bin'}{os.pathsep}{os.environ['PATH']}")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def s3_environment(endpoint):
    """With these, no client looks for credentials anywhere else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": endpoint,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


@contextlib.contextmanager
def _serving(command, log, is_ready):
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=log.parent)
    try:
        deadline = time.monotonic() + 120
        while True:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            with contextlib.suppress(OSError):
                is_ready()
                break
            time.sleep(0.2)
        yield
    finally:
        process.kill()
        process.wait()


def _request(method, url, content=b"", kind="application/octet-stream"):
    request = urllib.request.Request(url, content, {"Content-Type": kind}, method=method)
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=20).close()


@contextlib.contextmanager
def seaweedfs():
    """An S3 server with the bucket `BUCKET`. Yields its endpoint."""
    parts = [f"-{part}.port{kind}" for part in ("s3", "filer", "master", "volume") for kind in ("", ".grpc")]
    ports = dict(zip(parts, free_ports(len(parts)), strict=True))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        command = [WEED, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += ["-s3", "-s3.ip.bind=127.0.0.1", f"-s3.config={folder / 'users.json'}", "-s3.port.iceberg=0"]
        command += ["-master.volumeSizeLimitMB=256", "-volume.max=100", "-master.electionTimeout=1s"]
        command += [f"-{part}.localSocket={folder / part}.sock" for part in ("filer", "s3")]
        command += [f"{flag}={port}" for flag, port in ports.items()]

        def is_ready():
            _request("PUT", f"http://127.0.0.1:{ports['-filer.port']}/buckets/{BUCKET}/ready", b"yes")
            socket.create_connection(("127.0.0.1", ports["-s3.port"])).close()

        with _serving(command, folder / "log", is_ready):
            yield f"http://127.0.0.1:{ports['-s3.port']}"


class Relay:
    """Passes requests on to a server. `answer(method, path)` may return a status to give instead, or wait."""

    def __init__(self, endpoint):
        (self._port,) = free_ports(1)
        self.endpoint, self.requests = f"http://127.0.0.1:{self._port}", []
        self.answer = lambda method, path: None
        self._target, self._server = endpoint.removeprefix("http://"), None

    def start(self):
        relay = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def relay(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                relay.requests.append((self.command, self.path))
                status, headers, content = relay.answer(self.command, self.path), [("Content-Length", "0")], b""
                if status is None:
                    with contextlib.closing(http.client.HTTPConnection(relay._target)) as server:
                        server.request(self.command, self.path, body, dict(self.headers))
                        reply = server.getresponse()
                        status, headers, content = reply.status, reply.getheaders(), reply.read()
                self.send_response_only(status)
                for name, value in [*headers, ("Connection", "close")]:
                    if name != "Transfer-Encoding":
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

            do_GET = do_PUT = do_HEAD = do_DELETE = do_POST = relay

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

            def handle_error(self, request, address):
                """A killed client leaves in the middle of a request."""

        self._server = Server(("127.0.0.1", self._port), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None
