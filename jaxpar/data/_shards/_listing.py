"""From what a user names to files of one format."""

import fnmatch
import functools
import glob
import logging
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxpar._errors import InputError, shorten
from jaxpar.data._shards import _remote
from jaxpar.data._shards._file import File
from jaxpar.data._workers import ordered_map

_log = logging.getLogger("jaxpar")

_SUFFIXES = {
    "parquet": "parquet|pq",
    "jsonl": "jsonl|ndjson|json",
    "tar": "tar|tgz",
    "tfrecord": "tfrecords?|tfrec",
    "arrayrecord": "array_?record",
    "npy": "npy",
    "bin": "bin",
}
_FORMAT = re.compile(
    rf"\.(?:{'|'.join(f'(?P<{name}>{ends})' for name, ends in _SUFFIXES.items())})"
    r"(?:-\d+(?:-of-\d+)?)?(?:\.(?:gz|zst|bz2|xz|lz4))?$",
    re.IGNORECASE,
)
_SPLIT = re.compile(r"(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:id|idation)?|dev)(?![a-z])")
_COMPRESSED = (".zst", ".bz2", ".xz", ".lz4")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_MOST_FILES = 10_000_000
_REQUESTS = 16


def find_files(names: Any, format: str | None) -> tuple[list[File], str]:
    """The files and their format. A list keeps its order; what a glob or a folder stands for is sorted by path."""
    names = list(names) if isinstance(names, Iterable) and not isinstance(names, str | bytes) else [names]
    if not names or not all(isinstance(name, str | os.PathLike) and os.fspath(name) for name in names):
        raise InputError(
            f"shards needs a path, a glob, a folder, a URL or a list of those, not {shorten(names) or []}."
        )
    names = [each for name in names for each in _expanded(os.fspath(name))]
    threads = _REQUESTS if len(names) > 1 and "://" in names[0] else 0
    files = [file for found in ordered_map(lambda name: _files(name, format), names, threads) for file in found]
    format = format or _common_format(files)
    unreadable = _COMPRESSED if format in ("jsonl", "tar", "tfrecord") else (*_COMPRESSED, ".gz")
    if packed := next((file for file in files if file.name.endswith(unreadable)), None):
        raise InputError(f"{packed.name} is compressed in a way that can't be read in place. Unpack it first.")
    return files, format


def _common_format(files: list[File]) -> str:
    examples = {_format_of(file): file for file in files}
    if None in examples:
        raise InputError(
            f"The name {examples[None].name} shows no format. Pass format=, one of {', '.join(_SUFFIXES)}."
        )
    if len(examples) > 1:
        listed = shorten(file.name for file in examples.values())
        raise InputError(f"The files differ in format: {listed}. Choose one kind with a glob.")
    return str(next(iter(examples)))


def _format_of(file: File) -> str | None:
    return _format_by_ending(file.name.rpartition("/")[2].partition(".")[2])


@functools.lru_cache(maxsize=1024)
def _format_by_ending(ending: str) -> str | None:
    match = _FORMAT.search(f".{ending}")
    return match.lastgroup if match else None


def _expanded(name: str) -> list[str]:
    """`a-{08..10}` as `a-08`, `a-09` and `a-10`."""
    if not (match := _RANGE.search(name)):
        return [name]
    numbers, ends = range(int(match[1]), int(match[2]) + 1), _expanded(name[match.end() :])
    if not 0 < len(numbers) * len(ends) <= _MOST_FILES:
        raise InputError(f"The range {match[0]} in {name} must count upwards, to at most {_MOST_FILES:,} files.")
    return [f"{name[: match.start()]}{number:0{len(match[1])}}{end}" for number in numbers for end in ends]


def _files(name: str, format: str | None) -> list[File]:
    if name.startswith(("http://", "https://")):
        if "*" in name or name.endswith("/"):
            raise InputError(f"HTTP can't list {name}. Give a list of URLs, or a range like part-{{000..127}}.tar.")
        return [File(name, *_remote.head(name))]
    found, is_folder = _in_bucket(name) if "://" in name.removeprefix("file://") else _on_disk(name)
    if is_folder:
        found = _data_among(name, found, format)
    if not found:
        raise InputError(f"No file matches {name}. Check the path; known formats are {', '.join(_SUFFIXES)}.")
    return sorted(found)


def _on_disk(name: str) -> tuple[list[File], bool]:
    # With a list of 100,000 names, `Path` would take seconds.
    path = os.path.expanduser(name.removeprefix("file://"))  # noqa: PTH111
    full = os.path.abspath(path)  # noqa: PTH100
    is_file = os.path.isfile(full)  # noqa: PTH113
    is_folder = not is_file and Path(full).is_dir()
    paths: Iterable[str] = _below(full) if is_folder else [full]
    if not (is_file or is_folder):
        paths = glob.iglob(str(Path(glob.escape(str(Path.cwd())), path)), recursive=True)  # noqa: PTH207
    found = []
    for each in paths:
        try:
            facts = os.stat(each)  # noqa: PTH116
        except OSError as error:
            raise InputError(f"Can't read {each}: {error.strerror}.") from None
        if stat.S_ISREG(facts.st_mode):
            found.append(File(each, facts.st_size, str(facts.st_mtime_ns)))
    return found, is_folder


def _below(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "_"))]
        yield from (f"{parent}/{name}" for name in names if not name.startswith("."))


def _in_bucket(name: str) -> tuple[list[File], bool]:
    if glob.has_magic(name):
        found = map(File._make, _remote.listed(re.split(r"[*?[]", name)[0].rpartition("/")[0]))
        pattern, deep = name.replace("**/", "*"), "**" in name
        matches = (file for file in found if fnmatch.fnmatchcase(file.path, pattern))
        return [file for file in matches if deep or file.path.count("/") == name.count("/")], False
    if not _FORMAT.search(name) and (below := _remote.listed(name)):
        return list(map(File._make, below)), True
    return [File(name, *_remote.head(name))], False


def _data_among(folder: str, files: list[File], format: str | None) -> list[File]:
    """Leaves out a folder's notes and markers, such as `README.md`, `dataset_info.json` and `_SUCCESS`."""
    files = [file for file in files if not file.path.rpartition("/")[2].startswith((".", "_"))]
    known = [file for file in files if (found := _format_of(file)) and format in (None, found)]
    data = [file for file in known if not file.path.endswith(".json")] or known or (files if format else [])
    if len(data) < len(files):
        left_out = set(files) - set(data)
        _log.info(
            "%d file(s) in %s are left out: %s.", len(left_out), folder, shorten(sorted(f.path for f in left_out))
        )
    top = folder.rstrip("/").rpartition("/")[2] + "/"
    named = ((_SPLIT.findall(file.path.rpartition(top)[2].lower()), file) for file in data)
    if len(splits := {words[-1][:3]: file.name for words, file in named if words}) > 1:
        raise InputError(
            f"{folder} holds several splits, such as {' and '.join(splits.values())}. Choose one with a glob or its "
            "folder. To read them all as one, give a glob or a list that names them."
        )
    return data
