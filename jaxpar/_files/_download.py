"""One file over HTTP, with retries and a checksum."""

import hashlib
import http.client
import logging
import re
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

from jaxpar._errors import InputError

_log = logging.getLogger("jaxpar")
_ATTEMPTS = 4
_FIRST_PAUSE_SECONDS = 0.5
_SOCKET_SECONDS = 30
_WORTH_RETRYING = (408, 425, 429)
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


def download(url: str, path: Path, checksum: str | None) -> None:
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            fault = _stream(url, path) or checksum_fault(path, checksum)
        except urllib.error.HTTPError as error:
            error.close()
            fault = f"HTTP {error.code} {error.reason}"
            if error.code < 500 and error.code not in _WORTH_RETRYING:
                raise InputError(f"{url} can't be downloaded: {fault}. Check the address.") from None
        except (OSError, http.client.HTTPException) as error:
            fault = str(getattr(error, "reason", error)) or type(error).__name__
        if fault is None:
            return
        if attempt < _ATTEMPTS:
            pause = _FIRST_PAUSE_SECONDS * 2 ** (attempt - 1)
            _log.warning("The download of %s failed (%s). Trying again in %g s.", url, fault, pause)
            time.sleep(pause)
    raise InputError(
        f"{url} can't be downloaded: {fault} (after {_ATTEMPTS} attempts). "
        "Check the address, the checksum and the network, or fetch the file yourself and pass its path."
    )


def _stream(url: str, path: Path) -> str | None:
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    _log.info("Downloading %s", url)
    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    with urllib.request.urlopen(url, timeout=_SOCKET_SECONDS) as response, path.open("wb") as file, bar:
        size = response.length
        task = bar.add_task("", total=size)
        while block := response.read(1 << 16):
            file.write(block)
            bar.advance(task, len(block))
        if size is not None and file.tell() != size:
            return f"the connection was cut after {file.tell()} of {size} bytes"
    return None
