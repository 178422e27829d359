"""The cache of a host: folders that are built once, downloads and unpacked archives."""

import contextlib
import hashlib
import logging
import os
import re
import shutil
import sys
import urllib.parse
import uuid
from collections.abc import Callable
from pathlib import Path

from jaxpar._activity import doing
from jaxpar._errors import InputError
from jaxpar.storage._archives import is_archive, unpack
from jaxpar.storage._claim import claimed
from jaxpar.storage._location import Location
from jaxpar.storage._requests import Passing, Refused, content_range, http_get, retrying
from jaxpar.storage._writing import PathLike, digest

_log = logging.getLogger("jaxpar")
_MAX_BYTES = 256 * 2**30
_VERSION = 2  # Raise it when an archive unpacks to other files.
_ATTEMPTS = 4  # Those that add to the file don't count.
_ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jaxpar"
    return Path(os.environ.get("JAXPAR_CACHE") or default).expanduser().resolve()


def build_once(name: str, build: Callable[[Path], object]) -> Path:
    """Returns the cached folder `name`, first letting `build(empty_folder)` fill it if it doesn't exist.

    One process builds while the others wait. The folder gets its name only when it is complete. If `build` raises,
    those waiting raise too; if its process dies, one of them takes over. Put a digest of the inputs in `name`.
    The cache is JAXPAR_CACHE, by default `~/.cache/jaxpar`.
    """
    target = cache_folder() / name
    if Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).name:
        raise InputError(f"{name!r} is no name for a cached folder. Use a plain name such as 'tokens-3fa9'.")
    if target.is_dir():
        return target

    work = target.with_name(f".{target.name}.work")
    partial, failure = work / "partial", work / "failure"
    earlier_failure, advice = _text(failure), "Set JAXPAR_CACHE to a writable folder."
    with doing(f"preparing {name}", patient=True), claimed(Location.of(work), wait=True, advice=advice):
        if target.is_dir():
            return target
        if (latest := _text(failure)) and latest != earlier_failure:
            raise InputError(f"The process that was preparing {name} failed: {latest.partition(' ')[2]}")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            build(partial)
            partial.rename(target)
        except Exception as error:
            with contextlib.suppress(OSError):
                failure.write_text(f"{uuid.uuid4().hex} {error}", encoding="utf-8", errors="replace")
            raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return target


def _text(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8")
    except OSError:
        return None


def fetch(source: PathLike, *, checksum: str | None = None, max_bytes: int = _MAX_BYTES) -> Path:
    """Returns a local path for a URL, an archive, a file or a folder.

    A URL is downloaded and a zip or tar file is unpacked, each once per host, into the cache (see `build_once`). If an
    archive holds one folder and nothing else, that folder is returned. Other files and folders come back as they are.

    Args:
        checksum: Of the file, such as "sha256:9f86…" or "md5:9001…".
        max_bytes: The most that an archive may unpack to; 256 GiB by default.
    """
    if re.match(r"[a-zA-Z][\w+.-]+://", str(source)):
        path = _downloaded(str(source), checksum, max_bytes)
    else:
        path = Path(source).expanduser()
        if not path.exists():
            raise InputError(f"{source} doesn't exist. Name a file, a folder, an archive or an http(s) URL.")
        if path.is_file() and (fault := _checksum_fault(path, checksum)):
            raise InputError(f"{source} is not the expected file: {fault}. Fetch it again, or correct the checksum.")
    if not path.is_file() or not is_archive(path):
        return path

    facts = path.stat()
    name = _cache_name("unpacked", path.name, str(path.resolve()), facts.st_size, facts.st_mtime_ns, _VERSION)
    folder = build_once(name, lambda partial: unpack(path, partial, max_bytes))
    entries = [entry for entry in folder.iterdir() if not _is_litter(entry.name)]
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else folder


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")


def _cache_name(kind: str, file_name: str, *identity: object) -> str:
    return f"{kind}/{file_name[:40]}-{digest(repr(identity), 16)}"


def _parse_checksum(checksum: str) -> tuple[str, str]:
    """The algorithm and the hex digest of `sha256:...`, `md5:...` or a bare digest."""
    match = re.fullmatch(r"(?:(\w+):)?([0-9a-f]+)", checksum.strip().lower())
    if not match or len(match[2]) not in _ALGORITHMS or match[1] not in (None, _ALGORITHMS[len(match[2])]):
        raise InputError(f"{checksum!r} is no checksum. Give an md5, sha1, sha256 or sha512 digest, like 'sha256:9f…'.")
    return _ALGORITHMS[len(match[2])], match[2]


def _checksum_fault(path: Path, checksum: str | None) -> str | None:
    if checksum is None:
        return None
    algorithm, expected = _parse_checksum(checksum)
    with path.open("rb") as file:
        found = hashlib.file_digest(file, algorithm).hexdigest()
    return None if found == expected else f"its {algorithm} checksum is {found}, not {expected}"


def _downloaded(url: str, checksum: str | None, max_bytes: int) -> Path:
    parts = urllib.parse.urlsplit(url)
    if parts.scheme not in ("http", "https"):
        raise InputError(f"Only http and https addresses can be downloaded, not {url}. Copy it to a local path.")
    file_name = Path(urllib.parse.unquote(parts.path)).name.strip(".")[-100:] or "download"
    name = _cache_name("downloads", file_name, url, checksum and _parse_checksum(checksum))
    return build_once(name, lambda new: _download(url, new / file_name, checksum, max_bytes)) / file_name


def _download(url: str, path: Path, checksum: str | None, max_bytes: int) -> None:
    """A transfer that is cut goes on where it stopped, even in a later process."""
    part = path.parent.with_name("received")  # Beside the folder that is being built, which a failure deletes.
    failures = longest = 0

    def attempt() -> None:
        coding = _receive(url, part)
        # Some servers call a .gz file's own compression an encoding.
        as_sent = path.suffix in (".gz", ".tgz") or (coding and checksum and not _checksum_fault(part, checksum))
        _decode(part, path, "" if as_sent else coding, max_bytes)
        if fault := _checksum_fault(path, checksum):
            raise Passing(fault)

    def on_fault(fault: Passing) -> None:
        nonlocal failures, longest
        size = part.stat().st_size if part.exists() else 0
        failures, longest = failures + (not 0 < longest < size), max(longest, size)
        if failures == _ATTEMPTS:
            raise Refused(f"{fault} (after {_ATTEMPTS} attempts)")
        _log.warning("The download of %s failed (%s). Trying again.", url, fault)

    try:
        retrying(attempt, on_fault)
    except (Refused, OSError) as error:
        raise InputError(
            f"{url} can't be downloaded: {error}. "
            "Check the address, the checksum and the network, or fetch the file yourself and pass its path."
        ) from None


def _receive(url: str, part: Path) -> str:
    """Completes `part` with the bytes as they are sent, and returns their Content-Encoding."""
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    _log.info("Downloading %s", url)
    note = part.with_suffix(".version")
    have = part.stat().st_size if part.exists() and note.exists() else 0
    with http_get(url, f"{have}-" if have else None) as answer:
        start, size = content_range(answer) or (0, answer.raw.length_remaining)
        version = ascii([size, *map(answer.headers.get, ("ETag", "Last-Modified", "Content-Encoding"))])
        if answer.status_code in (206, 416) and not (have and start == have and version == note.read_text()):
            part.unlink(missing_ok=True)
            raise Passing("the file has changed on the server")
        columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
        bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
        with part.open("ab" if start else "wb") as file, bar:
            note.write_text(version)
            task = bar.add_task("", total=size, completed=start)
            answer.raw.enforce_content_length = False  # Checked below, with a plainer message.
            for block in answer.raw.stream(1 << 16, decode_content=False):
                bar.advance(task, file.write(block))
            if size is not None and file.tell() != size:
                raise Passing(f"the connection was cut after {file.tell()} of {size} bytes")
    note.unlink()
    return answer.headers.get("Content-Encoding", "")


def _decode(part: Path, path: Path, coding: str, max_bytes: int) -> None:
    import urllib3

    if not coding:
        part.replace(path)
        return
    with part.open("rb") as sent, path.open("wb") as file:
        part.unlink()
        try:
            for block in urllib3.HTTPResponse(sent, {"Content-Encoding": coding}, preload_content=False).stream():
                if file.write(block) and file.tell() > max_bytes:
                    raise Refused(f"it unpacks to more than the limit of {max_bytes:,} bytes")
        except urllib3.exceptions.HTTPError as error:
            raise Passing(str(error.args[0])) from None
