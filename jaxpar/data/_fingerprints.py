"""Digests that tell whether data is still what it was.

Two sets of digests are compared by the keys that both have. Runs store them, so a digest that changes needs a new key.
"""

import contextlib
import json
import os
import re
import time
from collections.abc import Sequence
from typing import Any

import jax

from jaxpar import storage
from jaxpar._trees import fingerprint
from jaxpar.data._collate import as_arrays, is_field
from jaxpar.data._native import Unsized, native
from jaxpar.data._sources import Arrays, is_array, read, unmapped
from jaxpar.data._streams import digest

_SAMPLE = 16
_SECONDS = 2.0
_MOST_BYTES = 1 << 28


def data_fingerprint(source: Any, *, is_collated: bool = False) -> dict[str, str]:
    """For a prediction folder: digests all that is in memory, and a sample of what has to be loaded."""
    digests = _outline(source)
    base = unmapped(source)
    if isinstance(base, Arrays):
        digests["arrays"] = fingerprint(base.columns)
    elif isinstance(base, list | tuple) and all(is_field(x) or is_array(x) for x in jax.tree.leaves(base[0])):
        digests["examples"] = fingerprint([fingerprint(example) for example in base])
    if is_collated and digests.keys() & {"arrays", "examples"}:
        texts = (x for x in jax.tree.leaves(base[0]) if isinstance(x, str))
        if any(re.search(r"\w\.[a-zA-Z]\w{1,7}$", text) for text in texts):
            digests["names files"] = "yes"  # The collate function may load them, so rows need checksums.
    if source is not base or digests.keys() <= {"length", "files"}:
        first = range(min(len(source), 3))
        for index in first if "files" in digests else sorted({*first, *_spread(len(source), 2 * _SAMPLE)}):
            with contextlib.suppress(Exception):  # An unreadable example is reported when its turn comes.
                digests[f"example {index}"] = fingerprint(as_arrays(read(source, index, (0, 0, index))))
    return digests


def quick_fingerprint(source: Any) -> dict[str, str]:
    """For a run: digests the data whole if that is cheap, and a sample of its examples as the maps make them.

    It does the same for each source of a mixture, a zip or a pack. It leaves an iterable alone, since that may be
    readable only once.
    """
    digests, base = _outline(source), unmapped(source)
    for name, part in native(base).parts().items():
        digests |= {f"{key} of {name}": value for key, value in quick_fingerprint(part).items()}
    if isinstance(source, Unsized):
        return digests
    if isinstance(base, Arrays) and base.is_in_memory:
        columns = jax.tree.leaves(base.columns)
        if sum(column.nbytes for column in columns) <= _MOST_BYTES:
            digests["arrays"] = fingerprint([column for column in columns if column.dtype != object])
            if texts := [_of_list(column.tolist()) or "" for column in columns if column.dtype == object]:
                digests |= {"objects": " ".join(texts)} if all(texts) else {}
    elif whole := _of_list(base) if isinstance(base, list | tuple) else native(base).checksum(_MOST_BYTES):
        digests["contents"] = whole
    deadline = time.monotonic() + _SECONDS
    for index in _spread(len(source), _SAMPLE) if source is not base or "files" not in digests else ():
        if time.monotonic() < deadline:
            with contextlib.suppress(Exception):
                digests[f"example {index}"] = digest(read(source, index, (0, 0, index)))
    return digests


def _of_list(examples: Sequence[Any]) -> str | None:
    """Digests all examples. Returns None if that takes too long, or if they name files, which are free to move."""
    deadline, pieces = time.monotonic() + _SECONDS, []
    with contextlib.suppress(Exception):
        if any(isinstance(x, str) and os.sep in x and os.path.exists(x) for x in jax.tree.leaves(examples[0])):  # noqa: PTH110
            return None
        for start in range(0, len(examples), 256):
            if time.monotonic() > deadline:
                return None
            pieces.append(storage.digest(json.dumps(examples[start : start + 256], default=digest, sort_keys=True)))
        return storage.digest(pieces, 32)
    return None


def _outline(source: Any) -> dict[str, str]:
    digests = {} if isinstance(source, Unsized) else {"length": str(len(source))}
    if files := native(source).files():
        digests["files"] = fingerprint(list(files.values()))
    return digests


def _spread(length: int, count: int) -> list[int]:
    """Returns up to `count` indices, evenly spaced from the last example to the first."""
    return list(dict.fromkeys((length - 1) * number // (count - 1) for number in reversed(range(count)) if length))
