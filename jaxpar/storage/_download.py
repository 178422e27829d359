"""One file over HTTP. A transfer that is cut goes on where it stopped, even in a later process."""

import contextlib
import hashlib
import logging
import re
import ssl
import sys
import time
from pathlib import Path

from jaxpar._errors import InputError

_log = logging.getLogger("jaxpar")
_ATTEMPTS = 4  # Those that add to the file don't count.
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 600
_SOCKET_SECONDS = 30
_WORTH_RETRYING = (408, 416, 425, 429)
_ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}


def parse_checksum(checksum: str) -> tuple[str, str]:
    """The algorithm and the hex digest of `sha256:...`, `md5:...` or a bare digest."""
    match = re.fullmatch(r"(?:(\w+):)?([0-9a-f]+)", checksum.strip().lower())
    if not match or len(match[2]) not in _ALGORITHMS or match[1] not in (None, _ALGORITHMS[len(match[2])]):
        raise InputError(f"{checksum!r} is no checksum. Give an md5, sha1, sha256 or sha512 digest, like 'sha256:9f…'.")
    return _ALGORITHMS[len(match[2])], match[2]


def checksum_fault(path: Path, checksum: str | None) -> str | None:
    if checksum is None:
        return None
    algorithm, expected = parse_checksum(checksum)
    with path.open("rb") as file:
        found = hashlib.file_digest(file, algorithm).hexdigest()
    return None if found == expected else f"its {algorithm} checksum is {found}, not {expected}"


def download(url: str, path: Path, part: Path, checksum: str | None, max_bytes: int) -> None:
    """`part` holds what has arrived so far."""
    import requests
    import urllib3

    failures, longest = 0, 0
    while True:
        pause = _FIRST_PAUSE_SECONDS * 2**failures
        try:
            coding = _receive(url, part)
            # Some servers call a .gz file's own compression an encoding.
            as_sent = path.suffix in (".gz", ".tgz") or (coding and checksum and not checksum_fault(part, checksum))
            _decode(part, path, "" if as_sent else coding, max_bytes)
            if not (fault := checksum_fault(path, checksum)):
                return
        except requests.HTTPError as error:
            answer = error.response
            assert answer is not None
            fault = f"HTTP {answer.status_code} {answer.reason}"
            if answer.status_code < 500 and answer.status_code not in _WORTH_RETRYING:
                raise InputError(f"{url} can't be downloaded: {fault}. Check the address.") from None
            with contextlib.suppress(urllib3.exceptions.InvalidHeader):
                pause = max(pause, urllib3.Retry().get_retry_after(answer.raw) or 0)
        except (OSError, urllib3.exceptions.HTTPError) as error:
            fault = str(getattr(error.args[0], "reason", error)) if error.args else type(error).__name__
        size = part.stat().st_size if part.exists() else 0
        failures, longest = failures + (not 0 < longest < size), max(longest, size)
        if pause > _LONGEST_PAUSE_SECONDS:
            raise InputError(f"{url} can't be downloaded: {fault}. The server asks to wait {pause:.0f} s. Try later.")
        if failures == _ATTEMPTS:
            raise InputError(
                f"{url} can't be downloaded: {fault} (after {_ATTEMPTS} attempts). "
                "Check the address, the checksum and the network, or fetch the file yourself and pass its path."
            )
        _log.warning("The download of %s failed (%s). Trying again in %g s.", url, fault, pause)
        time.sleep(pause)


def _receive(url: str, part: Path) -> str:
    """Completes `part` with the bytes as they are sent, and returns their Content-Encoding."""
    import requests
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    _log.info("Downloading %s", url)
    note = part.with_suffix(".version")
    have = part.stat().st_size if part.exists() and note.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    trusted = ssl.get_default_verify_paths().cafile or True  # The system's authorities, which may include a company's.
    with requests.get(url, headers=headers, stream=True, timeout=_SOCKET_SECONDS, verify=trusted) as answer:
        if answer.status_code == 416:
            part.unlink(missing_ok=True)
        answer.raise_for_status()
        span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", answer.headers.get("Content-Range", ""))
        start, size = map(int, span.groups()) if span else (0, answer.raw.length_remaining)
        version = ascii([size, *map(answer.headers.get, ("ETag", "Last-Modified", "Content-Encoding"))])
        if answer.status_code == 206 and not (have and start == have and version == note.read_text()):
            part.unlink(missing_ok=True)
            raise OSError("the file has changed on the server")
        columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
        bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
        with part.open("ab" if start else "wb") as file, bar:
            note.write_text(version)
            task = bar.add_task("", total=size, completed=start)
            answer.raw.enforce_content_length = False  # Checked below, with a plainer message.
            for block in answer.raw.stream(1 << 16, decode_content=False):
                bar.advance(task, file.write(block))
            if size is not None and file.tell() != size:
                raise OSError(f"the connection was cut after {file.tell()} of {size} bytes")
    note.unlink()
    return answer.headers.get("Content-Encoding", "")


def _decode(part: Path, path: Path, coding: str, max_bytes: int) -> None:
    import urllib3

    if not coding:
        part.replace(path)
        return
    with part.open("rb") as sent, path.open("wb") as file:
        part.unlink()
        for block in urllib3.HTTPResponse(sent, {"Content-Encoding": coding}, preload_content=False).stream(1 << 16):
            file.write(block)
            if file.tell() > max_bytes:
                raise InputError(f"{path.name} is refused: it unpacks to more than the limit of {max_bytes:,} bytes.")
