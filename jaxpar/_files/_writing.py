"""Writing files so that a kill or a full disk leaves either the old content or the new."""

import json
import math
import os
from pathlib import Path
from typing import Any

import filelock

from jaxpar._errors import InputError

PathLike = str | os.PathLike[str]


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON that any parser reads: NaN and infinity become null."""
    plain = json.loads(json.dumps(value, default=jsonable), parse_constant=lambda _: None)
    return json.dumps(plain, indent=indent, ensure_ascii=False)


def jsonable(value: Any) -> Any:
    """The `default` hook of `json.dumps` for arrays and paths."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise InputError(f"A {type(value).__name__} can't be stored as JSON. Use numbers, strings, lists and dicts.")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Reads one of jaxpar's JSON files, refusing a format that this release doesn't know."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Repair it, or use another folder.") from None
    version = content.get("format_version", math.nan) if isinstance(content, dict) else math.nan
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by jaxpar. Use another folder.")
    if version > newest:
        raise InputError(f"{path} has format version {version}, and this jaxpar reads up to {newest}. Upgrade jaxpar.")
    return content


def lock_folder(folder: Path) -> filelock.BaseFileLock:
    """Makes the folder and takes the right to write it. The system releases the lock if the process dies."""
    lock = filelock.FileLock(folder / ".lock", thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another run is writing to {folder}. Wait for it to end, or use another folder.") from None
    except OSError as error:
        raise InputError(f"Can't write to {folder}: {error.strerror or error}. Choose a writable folder.") from None
    return lock
