"""From whatever a user names as data to a local file or folder."""

import hashlib
import re
import urllib.parse
from pathlib import Path

from jaxpar._errors import InputError
from jaxpar.storage._archives import is_archive, unpack
from jaxpar.storage._download import checksum_fault, download, parse_checksum
from jaxpar.storage._once import build_once, cache_folder
from jaxpar.storage._writing import PathLike

_MAX_BYTES = 256 * 2**30
_VERSION = 2  # Raise it when an archive unpacks to other files.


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
        if path.is_file() and (fault := checksum_fault(path, checksum)):
            raise InputError(f"{source} is not the expected file: {fault}. Fetch it again, or correct the checksum.")
    if not path.is_file() or not is_archive(path):
        return path

    facts = path.stat()
    name = _cache_name("unpacked", path.name, str(path.resolve()), facts.st_size, facts.st_mtime_ns, _VERSION)
    folder = build_once(name, lambda partial: unpack(path, partial, max_bytes))
    entries = [entry for entry in folder.iterdir() if not _is_litter(entry.name)]
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else folder


def _downloaded(url: str, checksum: str | None, max_bytes: int) -> Path:
    parts = urllib.parse.urlsplit(url)
    if parts.scheme not in ("http", "https"):
        raise InputError(f"Only http and https addresses can be downloaded, not {url}. Copy it to a local path.")
    file_name = Path(urllib.parse.unquote(parts.path)).name.strip(".")[-100:] or "download"
    name = _cache_name("downloads", file_name, url, checksum and parse_checksum(checksum))
    part = (cache_folder() / name).with_name(f".{Path(name).name}.part")
    return build_once(name, lambda new: download(url, new / file_name, part, checksum, max_bytes)) / file_name


def _cache_name(kind: str, file_name: str, *identity: object) -> str:
    return f"{kind}/{file_name[:40]}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")
