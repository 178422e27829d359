"""Writing files so that a kill or a full disk leaves either the old content or the new."""

import json
import math
import os
from pathlib import Path
from typing import Any

from jaxpar._errors import InputError

PathLike = str | os.PathLike[str]


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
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


def parse_versioned(stored: bytes, newest: int, path: str) -> dict[str, Any]:
    """Reads one of jaxpar's JSON files, refusing a format that this release doesn't know."""
    try:
        content = json.loads(stored)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Repair it, or use another folder.") from None
    version = content.get("format_version", math.nan) if isinstance(content, dict) else math.nan
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by jaxpar. Use another folder.")
    if version > newest:
        raise InputError(f"{path} has format version {version}, and this jaxpar reads up to {newest}. Upgrade jaxpar.")
    return content
