"""`checkpoint.json`: what a checkpoint holds, and where. It is written last, which makes the checkpoint final."""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from typing import Any

from jaxpar._errors import InputError
from jaxpar.runs._policy import Score
from jaxpar.storage import parse_versioned

Manifest = dict[str, Any]

FORMAT_VERSION = 2
NAME = "checkpoint.json"
SHARED = "frozen"
"""The folder beside the checkpoints whose files several of them name."""


class Damaged(Exception):
    pass


def encode(step: int, score: Score | None, content: Mapping[str, Any]) -> str:
    stored_score = score and {**dataclasses.asdict(score), "value": repr(score.value)}
    manifest = {"format_version": FORMAT_VERSION, "step": step, "score": stored_score, **content}
    return json.dumps({**manifest, "checksum": _checksum(manifest)})


def decode(content: bytes, source: str) -> Manifest:
    """Of any format, as the newest one."""
    try:
        stored = json.loads(content)
        if stored["format_version"] > FORMAT_VERSION:
            parse_versioned(content, FORMAT_VERSION, source)
        if stored.pop("checksum") != _checksum(stored):
            raise Damaged(f"{NAME} has changed")
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"{NAME} can't be read: {error}") from None
    if stored["format_version"] == 1:
        stored["arrays"] = {name: {**info, "folder": "arrays"} for name, info in stored["arrays"].items()}
        stored |= {"cuts": {}, "hyperparameters": {}, "provisional": False}
    return stored


def score_of(manifest: Manifest) -> Score | None:
    score = manifest["score"]
    return score and Score(**{**score, "value": float(score["value"])})


def folder_of(file: str) -> str:
    """Of a name in "files": the folder that one save wrote, and that is kept or deleted as a whole."""
    return "/".join(file.split("/")[: 2 if is_shared(file) else 1])


def is_shared(name: str) -> bool:
    return name.startswith(f"{SHARED}/")


def _checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
