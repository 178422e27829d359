"""Where the blocks of a set of files are. It is found once, kept in the cache, and mapped into memory."""

import contextlib
import functools
import json
import time
from pathlib import Path
from typing import Any

import numpy as np

from jaxpar import cluster
from jaxpar._errors import InputError
from jaxpar.data._native import NEVER_SKIPPED, SourceError, survey
from jaxpar.data._shards._file import File
from jaxpar.data._shards._format import Block, Format
from jaxpar.data._workers import ordered_map
from jaxpar.storage import build_once, cache_folder, digest, write_atomically

REQUESTS = 16  # How many a host sends at once.
_VERSION = 2  # Raise it when a scan finds something else in the same file.
_WORTH_KEEPING_SECONDS = 0.02
_MOST_RUNS = 1 << 18  # Each epoch shuffles a table of them.


class Index:
    """The blocks of all files, numbered in order. If all hosts make it `together`, they share the scans.

    Attributes:
        starts: The index of each block's first record, and last the number of records.
        runs: Like `starts`, but with neighbours joined if there are very many blocks.
        first_blocks: The number of each file's first block, and last the number of blocks.
        checksums: A number for each file, which changes with its size, its blocks or its bytes.
        faults: What is wrong with each block that stands for lost records, by its number.
    """

    def __init__(self, files: list[File], format: Format, *, together: bool) -> None:
        name = f"shards/{_digest(format, ' '.join(f'{file.name} {file.size} {file.version}' for file in files))}"

        def scan_all(together: bool) -> list[Any]:
            in_order = functools.partial(ordered_map, workers=REQUESTS if files[0].is_remote else 0)
            return survey("Indexing files", functools.partial(_scan, format), files, in_order, together=together)

        is_shared = together and all(cluster.gather(not (cache_folder() / name).is_dir()))
        scans = scan_all(True) if is_shared else None
        self._folder = build_once(name, lambda folder: _write(files, format, scans or scan_all(False), folder))
        self._open()

    def _open(self) -> None:
        try:
            facts = json.loads((self._folder / "facts.json").read_text(encoding="utf-8"))
            self._blocks, self.starts, self.runs, self.first_blocks, self.checksums = (
                np.asarray(np.load(self._folder / f"{name}.npy", mmap_mode="r"))
                for name in ("blocks", "starts", "runs", "first_blocks", "checksums")
            )
        except (OSError, ValueError, EOFError) as error:
            raise SourceError(f"An index of shards is damaged ({error}). Delete {self._folder}.") from None
        self.faults = {int(block): str(fault) for block, fault in facts["faults"].items()}
        self.lists, self.size = frozenset(facts["lists"]), int(facts["size"])
        self.most_bytes, self.most_records = int(facts["most_bytes"]), int(facts["most_records"])

    def __getstate__(self) -> Path:
        return self._folder

    def __setstate__(self, folder: Path) -> None:
        self._folder = folder
        self._open()

    def block(self, number: int) -> Block:
        return Block(*self._blocks[number].tolist())

    def file_of(self, block: int) -> int:
        return int(self.first_blocks.searchsorted(block, side="right")) - 1


def _digest(format: Format, text: str) -> str:
    return digest(f"{_VERSION} {format} {text}".encode(errors="surrogateescape"), 32)


def _scan(format: Format, file: File) -> dict[str, Any]:
    """Scans one file. A slow scan is kept on its own, so that neither a new file nor an interruption repeats it."""
    kept, started = Path(f"{cache_folder()}/shards/scans/{_digest(format, file.key)}.json"), time.monotonic()
    try:
        found = json.loads(kept.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        try:
            found = vars(format.scan(file))
        except NEVER_SKIPPED:
            raise
        except InputError as error:
            raise InputError(f"Can't read {file.name}: {error}.") from None
        if file.is_remote or time.monotonic() - started > _WORTH_KEEPING_SECONDS:
            with contextlib.suppress(OSError):
                write_atomically(kept, json.dumps(found), durable=False)
    columns = found["columns"] and dict.fromkeys(dict(file.columns), "") | found["columns"]
    return found | {"columns": columns, "blocks": np.array(found["blocks"], np.int64).reshape(-1, len(Block._fields))}


def _write(files: list[File], format: Format, scans: list[dict[str, Any]], folder: Path) -> None:
    _check_columns(files, scans, format.columns)
    blocks = np.concatenate([scan["blocks"] for scan in scans])
    records, sizes = blocks[:, 0], blocks[:, 1]
    starts, first_blocks = np.r_[0, np.cumsum(records)], np.cumsum([0, *(len(scan["blocks"]) for scan in scans)])
    runs = np.r_[starts[: -1 : len(blocks) // _MOST_RUNS + 1], starts[-1]]
    checksums = [
        bytes.fromhex(digest([f"{file.size} {scan['checksum']}", scan["blocks"].tobytes()], 16))
        for file, scan in zip(files, scans, strict=True)
    ]
    arrays = {"blocks": blocks, "starts": starts, "runs": runs, "first_blocks": first_blocks}
    for name, array in {**arrays, "checksums": np.frombuffer(b"".join(checksums), "<u8")}.items():
        np.save(folder / f"{name}.npy", array)
    facts = {
        "faults": {
            int(first) + int(block): fault
            for first, scan in zip(first_blocks, scans, strict=False)
            for block, fault in scan["faults"].items()
        },
        "lists": sorted({name for scan in scans for name in scan["lists"]}),
        "size": int(sizes.sum()),
        "most_bytes": int(sizes.max(initial=0)),
        "most_records": int(records.max(initial=0)),
    }
    (folder / "facts.json").write_text(json.dumps(facts), encoding="utf-8")


def _check_columns(files: list[File], scans: list[dict[str, Any]], chosen: tuple[str, ...] | None) -> None:
    # One file of each kind is enough, and one without records has no say.
    kinds = {
        repr((scan["columns"], scan["optional"])): (file.name, scan["columns"], scan["optional"])
        for file, scan in reversed(list(zip(files, scans, strict=True)))
        if scan["columns"] and len(scan["blocks"])
    }
    sometimes = {column for *_, optional in kinds.values() for column in optional}
    seen: dict[str, tuple[str, str]] = {}
    for name, columns, _ in kinds.values():
        for column, kind in columns.items():
            first, first_kind = seen.setdefault(column, (name, kind))
            if kind and first_kind and kind != first_kind and column in (chosen or columns):
                raise InputError(
                    f"The files' columns differ: {column!r} is {kind} in {name}, but {first_kind} in {first}. "
                    "Write them with one type, or leave that column out of columns=."
                )
    for name, columns, _ in kinds.values():
        for column in chosen or seen:
            if column not in columns and column not in sometimes:
                raise InputError(
                    f"The files' columns differ: {seen[column][0]} has {column!r}, but {name} has only "
                    f"{list(columns)}. Choose the ones that all have with columns=, or leave a file out."
                    if column in seen
                    else f"There is no column {column!r} in {name}, which has {list(columns)}."
                )
