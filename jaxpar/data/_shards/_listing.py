"""From what a user names to files of one format. The same rules apply on a disk and in a bucket.

Every file in a folder is read, or is named in the log as left out, or has the folder refused.
"""

import fnmatch
import functools
import glob
import logging
import os
import re
import urllib.parse
from collections.abc import Iterable
from typing import Any

from jaxpar._errors import InputError, shorten
from jaxpar.cluster import log_to_console
from jaxpar.data._shards._file import File, reading, without_query
from jaxpar.data._workers import ordered_map
from jaxpar.storage import Entry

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
    r"(?:-\d+(?:-of-\d+)?)?(?:\.(?:gz|zstd?|bz2|xz|lz4))?$",
    re.IGNORECASE,
)
_NOTE = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog|authors|checksums?|(md5|sha\d+)sums?)(\.txt|\.cff)?"
    r"|(dataset_(infos?|dict)|state|features|meta(data)?|index|manifest|config|sizes|(.*_)?stats)\.json"
    r"|.*\.(md|rst|html|pdf|py|sh|ipynb|ya?ml|toml|log|lock|crc|md5|sha\d+|idx|index|labels\.txt)|meta\.pkl|thumbs\.db",
    re.IGNORECASE,
)
_HIDDEN = re.compile(r"(^|/)([._]|lost\+found)")
_TABLE = re.compile(r"(|.*/)(_delta_log/|\.hoodie/|metadata/[^/]*\.metadata\.json)")  # Delta, Hudi and Iceberg.
_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:id|idation)?|dev|eval(?:uation)?|unsupervised)(?:set|data)?(?![a-z])"
)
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
    names = [each for name in names for each in _expanded(os.fspath(name).removeprefix("file://"))]
    threads = _REQUESTS if len(names) > 1 and "://" in names[0] else 0
    files = [file for found in ordered_map(lambda name: _files(name, format), names, threads) for file in found]
    format = format or _common_format(files)
    unreadable = (".bz2", ".xz", ".lz4") + (() if format in ("jsonl", "tar", "tfrecord") else (".gz", ".zst", ".zstd"))
    if packed := next((file for file in files if file.name.endswith(unreadable)), None):
        raise InputError(f"{packed.name} is compressed in a way that can't be read in place. Unpack it first.")
    if empty := [file.name for file in files if not file.size]:
        raise InputError(
            f"{shorten(empty)} has 0 bytes, as after a copy that was cut short. Copy it again, or delete it."
        )
    return files, format


def _common_format(files: list[File]) -> str:
    examples = {_format_of(file.name): file for file in files}
    if None in examples:
        raise InputError(
            f"The name {examples[None].name} shows no format. Pass format=, one of {', '.join(_SUFFIXES)}."
        )
    if len(examples) > 1:
        listed = shorten(file.name for file in examples.values())
        raise InputError(f"The files differ in format: {listed}. Choose one kind with a glob.")
    return str(next(iter(examples)))


def _format_of(path: str) -> str | None:
    return _format_by_ending(path.rpartition("/")[2].partition(".")[2])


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


def _absolute(name: str) -> str:
    # With a list of 100,000 names, `Path` would take seconds.
    return name if "://" in name else os.path.abspath(os.path.expanduser(name))  # noqa: PTH100, PTH111


def _files(name: str, format: str | None) -> list[File]:
    """What one name stands for: a file, or else a folder, or else a glob."""
    path, is_web = _absolute(name), name.startswith(("http://", "https://"))
    if is_web and re.search(r"\*|/$", shown := without_query(name)):
        raise InputError(f"HTTP can't list {shown}. Give a list of URLs, or a range like part-{{000..127}}.tar.")
    with reading(path) as location:
        entry = location.entry()
        is_file = entry and (entry.size or is_web)  # In a bucket, an empty object may mark a folder.
        listed = [] if is_file else location.entries(lambda folder: not _HIDDEN.search(folder))
    if listed:
        return _accounted(path.rstrip("/"), listed, _data_among(path, listed, format), named=listed)
    if entry:
        return [File(path, entry.size, entry.version)]
    if not glob.has_magic(name):
        raise InputError(f"No file matches {name}: it doesn't exist, or is an empty folder. Check the path.")

    start = name[: re.split(r"[*?[]", name)[0].rfind("/") + 1]
    folder, pattern = _absolute(start or "."), tuple(re.split("/+", name[len(start) :]))
    with reading(folder) as location:
        listed = location.entries(lambda path: _may_hold(pattern, path))
    chosen = [each for each in listed if _is_chosen(pattern, each.name)]
    near = [each for each in listed if _positions(pattern, each.name.rstrip("/"), hidden=True)]
    return _accounted(folder.rstrip("/"), listed, chosen, named=near, what=name)


def _positions(pattern: tuple[str, ...], path: str, hidden: bool = False) -> set[int]:
    """How many of a glob's parts the path may have used up. A name that is hidden matches only a hidden part.

    One more than all parts means that the path lies in a folder that matched and is named like a file, as Spark's are.
    """
    if not path:
        reached, name = {0}, ""
    else:
        parent, _, name = path.rpartition("/")
        reached, is_plain = set(), hidden or not _HIDDEN.match(name)
        for place in _folder_positions(pattern, parent, hidden):
            if place >= len(pattern):
                reached |= {len(pattern) + 1} if is_plain and (place > len(pattern) or _format_of(parent)) else set()
            elif (is_plain or _HIDDEN.match(pattern[place])) and fnmatch.fnmatchcase(name, pattern[place]):
                reached.add(place if pattern[place] == "**" else place + 1)
    for place, part in enumerate(pattern):
        reached |= {place + 1} if part == "**" and place in reached else set()
    return reached


_folder_positions = functools.lru_cache(maxsize=1024)(_positions)


def _may_hold(pattern: tuple[str, ...], folder: str) -> bool:
    return any(place != len(pattern) or _format_of(folder) for place in _positions(pattern, folder))


def _is_chosen(pattern: tuple[str, ...], path: str) -> bool:
    return not path.endswith("/") and max(_positions(pattern, path), default=0) >= len(pattern)


def _data_among(folder: str, listed: list[Entry], format: str | None) -> list[Entry]:
    """Leaves out a folder's hidden files and notes, and refuses it if the rest isn't plainly one set of shards."""
    rest = [each for each in listed if not _HIDDEN.search(each.name) and not each.name.endswith("/")]
    rest = [each for each in rest if not _NOTE.fullmatch(each.name.rpartition("/")[2])]
    _refuse_tables(folder, listed, rest)
    data = [each for each in rest if (found := _format_of(each.name)) and format in (None, found)] or rest
    # A .json file beside other shards is as likely a vocabulary as records.
    plain = [each for each in data if not each.name.lower().endswith(".json")] or data
    if unclear := sorted(each for each in set(data if format else rest).difference(plain) if each.size >= 0):
        raise InputError(
            f"{folder} holds {shorten(each.name for each in unclear)} beside shards such as {plain[0].name}, and "
            f"that may be data too. Choose the files with a glob, such as **/*.{plain[0].name.rpartition('.')[2]}."
        )
    named = ((_SPLIT.findall(each.name.lower()) or ["train"], each) for each in data)  # As `data` beside `test` is.
    if len(splits := {words[-1][:3]: each.name for words, each in named}) > 1:
        raise InputError(
            f"{folder} holds several splits, such as {' and '.join(splits.values())}. Choose one with a glob or its "
            "folder. To read them all as one, give a glob or a list that names them."
        )
    return data + [each for each in rest if each.size < 0]


def _refuse_tables(folder: str, listed: list[Entry], chosen: list[Entry]) -> None:
    for table in filter(None, (_TABLE.fullmatch(each.name) for each in listed)):
        if any(each.name.startswith(table[1]) for each in chosen):
            raise InputError(
                f"{folder.rstrip('/')}/{table[0]} shows a Delta, Hudi or Iceberg table, whose folder also keeps the "
                "files that were removed from it. Pass the list of its present files, as deltalake's "
                "DeltaTable(path).file_uris() gives it."
            )


def _accounted(folder: str, listed: list[Entry], chosen: list[Entry], named: list[Entry], what: str = "") -> list[File]:
    """Takes each chosen file once, though links may lead to it, and logs which of `named` are read and which not."""
    _refuse_tables(folder, listed, chosen)
    if unreadable := [f"{folder}/{each.name}" for each in chosen if each.size < 0]:
        raise InputError(f"Can't read {unreadable[0]}: it is a broken link, or closed to you. Repair or remove it.")
    by_origin: dict[str, Entry] = {}
    for each in sorted(chosen, key=lambda each: not each.origin.endswith(f"/{each.name}")):  # Links come last.
        by_origin.setdefault(each.origin or each.name, each)
    used = sorted(by_origin.values())
    left_out = sorted(set(named).difference(used))
    note = f" Left out: {shorten((each.name for each in left_out), 50)}." if left_out else ""
    if not used:
        raise InputError(f"No file matches {what or folder}. Known formats are {', '.join(_SUFFIXES)}.{note}")
    log_to_console()
    _log.info("Reading %d file(s) of %s: %s.%s", len(used), what or folder, shorten(each.name for each in used), note)
    columns = _partition_columns(folder, [each.name for each in used])
    return [
        File(f"{folder}/{each.name}", each.size, each.version, own) for each, own in zip(used, columns, strict=True)
    ]


def _partition_columns(folder: str, paths: list[str]) -> list[tuple[tuple[str, Any], ...]]:
    """Each file's columns from Hive's folders, such as `label=0/`. As in pyarrow, a column of numerals has integers."""
    found = [dict(re.findall(r"(?:^|(?<=/))([^/=]+)=([^/]*)/", path)) if "=" in path else {} for path in paths]
    if odd := next((path for path, each in zip(paths, found, strict=True) if each.keys() != found[0].keys()), None):
        raise InputError(
            f"In {folder}, the folders of {paths[0]} and {odd} name different columns. Choose files with a glob."
        )
    for column in found[0]:
        values: dict[str, Any] = {each[column]: urllib.parse.unquote(each[column]) for each in found}
        values.pop("__HIVE_DEFAULT_PARTITION__", None)
        kind = int if all(re.fullmatch(r"-?[0-9]{1,18}", value) for value in values.values()) else str
        for each in found:
            each[column] = kind(values[each[column]]) if each[column] in values else None
    return [tuple(each.items()) for each in found]
