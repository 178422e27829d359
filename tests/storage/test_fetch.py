"""Downloads from a local server, archives, and work done once per host."""

import gzip
import hashlib
import http.server
import io
import os
import subprocess
import sys
import tarfile
import threading
import time
import tracemalloc
import types
import zipfile
from pathlib import Path

import pytest

import jaxpar
from jaxpar.cluster import build_once, fetch
from jaxpar.storage import _requests
from tests.cluster import jobs

BODY = bytes(range(256)) * 1000
SHA256 = hashlib.sha256(BODY).hexdigest()
FETCH = "import sys, jaxpar.cluster; print('asking', flush=True); print(jaxpar.cluster.fetch(sys.argv[1]))"


@pytest.fixture
def server(monkeypatch):
    """Answers request n as `script[n]` says, and well once the script has run out."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            action = server.script[len(server.requests)] if len(server.requests) < len(server.script) else "whole"
            server.requests.append(self.path)
            if action in ("held", "held 404"):
                server.release.wait(30)
            if isinstance(action, int) or action == "held 404":
                self.send_response(404 if action == "held 404" else action)
                return self.finish_headers()
            asked = self.headers.get("Range") if server.resumes else None
            start, size = int(asked[6:-1]) if asked else 0, len(server.body)
            server.starts.append(start)
            self.send_response(206 if asked else 200)
            self.send_header("Content-Length", str(size - start))
            if asked:
                self.send_header("Content-Range", f"bytes {start}-{size - 1}/{size}")
            self.finish_headers()
            rest = BODY[::-1] if action == "wrong" else server.body[start:]
            self.wfile.write(rest[: server.cut_after] if action in ("cut", "stuck") else rest)
            if action == "stuck":
                server.release.wait(30)

        def finish_headers(self):
            for name, value in server.headers.items():
                self.send_header(name, value)
            self.end_headers()

        def log_message(self, *_):
            pass

    monkeypatch.setattr(_requests, "_FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.requests, server.body, server.release = [], [], BODY, threading.Event()
        server.resumes, server.starts, server.headers, server.cut_after = False, [], {}, 99_999
        server.url = f"http://127.0.0.1:{server.server_port}/data.bin"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.release.set()
        server.shutdown()


def finished_files():
    cache = Path(os.environ["JAXPAR_CACHE"])
    return [path for path in cache.rglob("*") if path.is_file() and "/." not in f"/{path.relative_to(cache)}"]


def fetchers(server, count):
    command = [sys.executable, "-c", FETCH, server.url]
    processes = [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(count)
    ]
    for process in processes:
        process.stdout.readline()
    return processes


def test_four_processes_download_once(server):
    server.script = ["held"]
    processes = fetchers(server, 4)
    time.sleep(1)
    server.release.set()
    [path] = {process.communicate(timeout=30)[0].strip() for process in processes}
    assert Path(path).read_bytes() == BODY and len(server.requests) == 1


def test_when_the_worker_fails_those_waiting_fail_too_and_a_later_try_starts_afresh(server):
    server.script = ["held 404"]
    processes = fetchers(server, 4)
    time.sleep(2)
    server.release.set()
    assert all("HTTP 404" in process.communicate(timeout=30)[1] and process.returncode for process in processes)
    assert len(server.requests) == 1 and not finished_files()
    assert fetch(server.url).read_bytes() == BODY


def test_when_the_worker_is_killed_another_takes_over(server):
    server.script = ["stuck"]
    [worker] = fetchers(server, 1)
    jobs.wait_for(lambda: server.requests)
    others = fetchers(server, 3)
    assert not finished_files()
    worker.kill()
    worker.communicate()
    [path] = {process.communicate(timeout=30)[0].strip() for process in others}
    assert Path(path).read_bytes() == BODY and len(server.requests) == 2


@pytest.mark.parametrize(("script", "checksum"), [(["cut"], None), ([503, "wrong", "cut"], f"sha256:{SHA256}")])
def test_a_passing_fault_is_retried(server, script, checksum):
    server.script = script
    assert fetch(server.url, checksum=checksum).read_bytes() == BODY
    assert len(server.requests) == len(script) + 1


@pytest.mark.parametrize(
    ("action", "message", "requests"),
    [("cut", "cut after 99999", 4), ("wrong", "checksum is", 4), (404, "HTTP 404", 1)],
)
def test_a_lasting_fault_is_an_error_that_leaves_no_file(server, action, message, requests):
    server.script = [action] * 9
    with pytest.raises(jaxpar.InputError, match=message):
        fetch(server.url, checksum=SHA256)
    assert len(server.requests) == requests and not finished_files()


def test_a_cut_download_resumes_as_long_as_it_gains(server):
    server.resumes, server.script, server.cut_after = True, ["cut"] * 6, 30_000
    assert fetch(server.url).read_bytes() == BODY
    assert server.starts == list(range(0, 180_001, 30_000))


@pytest.mark.parametrize("changed", [False, True])
def test_a_later_call_resumes_unless_the_file_has_changed(server, changed):
    server.resumes, server.script, server.headers = True, ["cut", 404], {"ETag": '"1"'}
    with pytest.raises(jaxpar.InputError):
        fetch(server.url)
    if changed:
        server.body, server.headers = BODY[::-1], {"ETag": '"2"'}
    assert fetch(server.url).read_bytes() == server.body
    assert server.starts == [0, 99_999, 0][: 2 + changed]


@pytest.mark.parametrize(("header", "pause"), [("10", 10), ("soon", 0.01)])
def test_retry_after_is_waited_for(server, monkeypatch, header, pause):
    pauses = []
    monkeypatch.setattr(_requests, "time", types.SimpleNamespace(sleep=pauses.append))
    server.script, server.headers = [429], {"Retry-After": header}
    assert fetch(server.url).read_bytes() == BODY and pauses == [pause]

    server.script, server.headers = [503] * 9, {"Retry-After": "7200"}
    with pytest.raises(jaxpar.InputError, match="asks to wait 7200 s"):
        fetch(server.url + "2")


def test_a_content_encoding_is_undone_within_the_limit(server):
    server.body, server.headers = gzip.compress(BODY), {"Content-Encoding": "gzip"}
    server.resumes, server.script, server.cut_after = True, ["cut"], 500
    assert fetch(server.url, checksum=SHA256).read_bytes() == BODY
    assert fetch(server.url + ".gz").read_bytes() == server.body
    assert fetch(server.url, checksum=hashlib.md5(server.body).hexdigest()).read_bytes() == server.body
    with pytest.raises(jaxpar.InputError, match="limit of 1,000 bytes"):
        fetch(server.url, max_bytes=1000)


def test_addresses_that_end_alike_do_not_collide(server):
    server.script = ["wrong"]
    assert fetch(server.url.replace("data", "an é/data")).read_bytes() != fetch(server.url).read_bytes()


def pack(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
    else:
        with tarfile.open(path, "w:gz") as archive:
            for name, data in files.items():
                info = tarfile.TarInfo(name)
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
    return path


@pytest.fixture(params=["data.zip", "data.tar.gz"])
def archive(request, tmp_path):
    return tmp_path / request.param


def test_an_archive_is_told_by_content_and_its_lone_folder_entered(archive, server):
    server.body = pack(archive, {"top/chat é/1.txt": b"1", "__MACOSX/._top": b"", ".DS_Store": b""}).read_bytes()
    assert (fetch(server.url) / "chat é" / "1.txt").read_bytes() == b"1"


def test_a_changed_archive_is_unpacked_again(archive):
    assert (fetch(pack(archive, {"a": b"1", "b": b""})) / "a").read_bytes() == b"1"
    assert (fetch(pack(archive, {"a": b"22222", "b": b""})) / "a").read_bytes() == b"22222"


@pytest.mark.parametrize("name", ["../out", "a/../../out", "..\\out", "C:/out", "{folder}/out"])
def test_paths_that_leave_the_folder_are_refused(archive, name):
    with pytest.raises(jaxpar.InputError, match="would leave the folder"):
        fetch(pack(archive, {"fine": b"", name.format(folder=archive.parent): b"x"}))
    assert not finished_files() and not (archive.parent / "out").exists()


def test_an_archive_past_the_limit_or_cut_short_is_refused(archive):
    pack(archive, {"a": BODY, "b": BODY})
    with pytest.raises(jaxpar.InputError, match="limit of 300,000 bytes"):
        fetch(archive, max_bytes=300_000)
    archive.write_bytes(archive.read_bytes()[:-200])
    with pytest.raises(jaxpar.InputError, match="can't be unpacked"):
        fetch(archive)
    assert not finished_files()


def pack_links(path, links):
    """With the file `top/a` after them."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, target in links.items():
                (info := zipfile.ZipInfo(name)).external_attr = 0o120777 << 16
                archive.writestr(info, target)
            archive.writestr("top/a", b"1")
    else:
        with tarfile.open(path, "w:gz") as archive:
            for name, target in links.items():
                (info := tarfile.TarInfo(name)).type, info.linkname = tarfile.SYMTYPE, target
                archive.addfile(info)
            (info := tarfile.TarInfo("top/a")).size = 1
            archive.addfile(info, io.BytesIO(b"1"))
    return path


def test_links_to_an_archives_files_become_copies(archive):
    top = fetch(pack_links(archive, {"top/cats/c": "../b", "top/b": "a"}))
    assert [(top / name).read_bytes() for name in ("a", "b", "cats/c")] == [b"1"] * 3
    assert not any(path.is_symlink() for path in top.rglob("*"))
    with pytest.raises(jaxpar.InputError, match="limit of 2 bytes"):
        fetch(pack_links(archive.with_name(f"more-{archive.name}"), {"b": "top/a", "c": "top/a"}), max_bytes=2)


@pytest.mark.parametrize("target", ["{folder}/outside", "../../outside", ".", "missing", "b"])
def test_any_other_link_is_refused(archive, target):
    (archive.parent / "outside").write_text("private")
    with pytest.raises(jaxpar.InputError, match="'top/b' leads to no file"):
        fetch(pack_links(archive, {"top/b": target.format(folder=archive.parent)}))
    assert not finished_files()


@pytest.mark.parametrize("kind", [tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE])
@pytest.mark.parametrize(("name", "first"), [("a.tar.gz", True), ("a.tar.gz", False), ("nameless", True)])
def test_a_huge_header_is_refused_unread(tmp_path, kind, name, first):
    header = tarfile.TarInfo("x")
    header.type, header.size = kind, 2**30
    start = gzip.compress((b"" if first else tarfile.TarInfo("fine").tobuf()) + header.tobuf(tarfile.GNU_FORMAT))
    (tmp_path / name).write_bytes(start + gzip.compress(b"a" * 2**20) * 1024)

    tracemalloc.start()
    try:
        with pytest.raises(jaxpar.InputError, match="header is over 1,048,576 bytes"):
            fetch(tmp_path / name, max_bytes=2**20)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_hard_links_take_one_pass_and_count_towards_the_limit(tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        info = tarfile.TarInfo("first")
        info.size = 100
        archive.addfile(info, io.BytesIO(BODY))
        for name in ["first", *map(str, range(1000))]:
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.LNKTYPE, "first"
            archive.addfile(link)
    with pytest.raises(jaxpar.InputError, match="limit of 50,000 bytes"):
        fetch(tmp_path / "a.tar.gz", max_bytes=50_000)
    backward, seek = [], gzip.GzipFile.seek

    def watched(file, offset, whence=0):
        backward.append(whence == 0 and offset < seek(file, 0, 1))
        return seek(file, offset, whence)

    monkeypatch.setattr(gzip.GzipFile, "seek", watched)
    monkeypatch.setattr(tarfile.TarFile, "getmembers", pytest.fail)

    assert [path.read_bytes() for path in fetch(tmp_path / "a.tar.gz").iterdir()] == [BODY[:100]] * 1001
    assert not any(backward)


def test_other_files_come_back_as_they_are(tmp_path):
    (tmp_path / "zeros.bin").write_bytes(bytes(20_000))
    assert fetch(tmp_path / "zeros.bin") == tmp_path / "zeros.bin"
    with pytest.raises(jaxpar.InputError, match="md5 checksum"):
        fetch(tmp_path / "zeros.bin", checksum="d41d8cd98f00b204e9800998ecf8427e")
    with pytest.raises(jaxpar.InputError, match="doesn't exist"):
        fetch(tmp_path / "absent")
    with pytest.raises(jaxpar.InputError, match="Only http and https"):
        fetch(tmp_path.as_uri())


def test_a_cache_is_built_once():
    first = build_once("tokens", lambda folder: (folder / "ids").write_text("1"))
    assert (build_once("tokens", pytest.fail) / "ids").read_text() == "1" and first.name == "tokens"
