"""What a user may pass as data: arrays, anything with `__len__` and `__getitem__`, or an iterable."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from jaxpar._errors import InputError
from jaxpar.data._native import Native
from jaxpar.data._sources import Arrays, Transform, is_array, mapped, unmapped
from jaxpar.data._streams import stream_of


def map(source: Any, fn: Transform) -> Any:
    """Data whose examples are `fn(example, rng)`, computed as they are loaded.

    `rng` is a NumPy generator keyed by the seed, the epoch and the example's position. Draw from nothing else: a global
    generator gives other results on other worker and host counts.
    """
    return mapped(as_source(source, may_be_empty=True), fn)


def as_source(data: Any, *, may_be_empty: bool = False) -> Any:
    """Turns what a user passes as data into a source with a length, a mixture or a stream, or refuses it."""
    if isinstance(unmapped(data), Native):  # Its length may have to wait for `prepare`.
        return data
    if isinstance(data, Mapping) or is_array(data):
        data = Arrays(data)
    elif isinstance(data, tuple) and len(data) > 1 and all(is_array(x) and np.ndim(x) for x in data):
        raise InputError(
            "A tuple of arrays could be fields or examples. Pass a dict like {'x': x, 'y': y}, or a list of examples."
        )
    elif isinstance(data, str | bytes | Set) or not (_is_indexed(data) or _is_stream(data)):
        raise InputError(
            f"Data must be a dict of arrays, have __len__ and __getitem__, or be an iterable of examples, but this is "
            f"a {type(data).__name__}. Pass the data set itself, not a loader; read files with jaxpar.data.shards."
        )
    elif not _is_indexed(data):
        return stream_of(data)
    if not may_be_empty and not len(data):
        raise InputError("The data is empty: it has no examples. Check its path and any filter or split.")
    return data


def _is_indexed(data: Any) -> bool:
    # PyTorch's and Hugging Face's iterable sets have a `__getitem__` that gives no example.
    is_iterable_set = any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)
    return hasattr(data, "__len__") and hasattr(data, "__getitem__") and not is_iterable_set


def _is_stream(data: Any) -> bool:
    """Rules out PyTorch's DataLoader, whose batches would be taken for examples."""
    return isinstance(data, Iterable) and not hasattr(data, "batch_sampler")
