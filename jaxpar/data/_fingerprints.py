"""Digests that tell whether data is still what it was. Two are compared by the keys that both have."""

import contextlib
import time
from typing import Any

import jax

from jaxpar._trees import fingerprint
from jaxpar.data._collate import as_arrays, is_field
from jaxpar.data._native import Unsized, native
from jaxpar.data._schedules import digest
from jaxpar.data._sources import Arrays, Mapped, is_array, read

_SAMPLE = 16
_SAMPLE_SECONDS = 2.0
_MOST_BYTES = 32 << 20


def data_fingerprint(source: Any) -> dict[str, str]:
    """Of all that is in memory, and of a sample of what has to be loaded."""
    digests = _outline(source)
    base = _unmapped(source)
    if isinstance(base, Arrays):
        digests["arrays"] = fingerprint(base.columns)
    elif isinstance(base, list | tuple) and all(is_field(x) or is_array(x) for x in jax.tree.leaves(base[0])):
        digests["examples"] = fingerprint([fingerprint(example) for example in base])
    if source is not base or digests.keys() <= {"length", "files"}:
        first = range(min(len(source), 3))
        for index in first if "files" in digests else sorted({*first, *_spread(len(source), 2 * _SAMPLE)}):
            with contextlib.suppress(Exception):  # An unreadable example is reported when its turn comes.
                digests[f"example {index}"] = fingerprint(as_arrays(read(source, index, (0, 0, index))))
    return digests


def quick_fingerprint(source: Any) -> dict[str, str]:
    """Costs little however large the data is. It leaves an iterable alone, since that may be readable only once."""
    digests = _outline(source)
    if isinstance(source, Unsized) or "files" in digests:  # An example of a shard would cost a block.
        return digests
    base = _unmapped(source)
    if isinstance(base, Arrays) and base.is_in_memory:
        columns = jax.tree.leaves(base.columns)
        if sum(column.nbytes for column in columns) <= _MOST_BYTES:
            digests["arrays"] = fingerprint([column for column in columns if column.dtype != object])
    deadline = time.monotonic() + _SAMPLE_SECONDS
    for index in _spread(len(source), _SAMPLE):
        if time.monotonic() < deadline:
            with contextlib.suppress(Exception):
                digests[f"example {index}"] = digest(read(source, index, (0, 0, index)))
    return digests


def _outline(source: Any) -> dict[str, str]:
    digests = {} if isinstance(source, Unsized) else {"length": str(len(source))}
    if files := native(source).files():
        digests["files"] = fingerprint(list(files.values()))
    return digests


def _unmapped(source: Any) -> Any:
    while isinstance(source, Mapped):
        source = source.source
    return source


def _spread(length: int, count: int) -> list[int]:
    """From the last example to the first, evenly."""
    return list(dict.fromkeys((length - 1) * number // (count - 1) for number in reversed(range(count)) if length))
