"""What counts as data: arrays in memory, or anything with `__len__` and `__getitem__`."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxpar._errors import InputError, shorten
from jaxpar._trees import PyTree, fingerprint, is_on_disk, name_of, named_leaves
from jaxpar.data._collate import as_arrays, is_field, warn_if_masked

Transform = Callable[[Any, np.random.Generator], Any]


def is_array(value: object) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


class Arrays:
    """Equally long arrays, from which a batch is cut with no per-example Python."""

    def __init__(self, columns: PyTree) -> None:
        self.columns = jax.tree.map_with_path(_column, _plain_dicts(columns), is_leaf=lambda x: isinstance(x, list))
        lengths = {name: column.shape[0] for name, column in named_leaves(self.columns).items()}
        if len(set(lengths.values())) > 1:
            listed = shorten(f"{name} has {length}" for name, length in lengths.items())
            raise InputError(f"The data's arrays must be equally long, but {listed} rows.")
        self._length = next(iter(lengths.values()), 0)
        self.is_in_memory = all(isinstance(column, np.ndarray) for column in jax.tree.leaves(self.columns))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> PyTree:
        # A copy, so that a transform which works in place can't change later epochs.
        return jax.tree.map(lambda column: np.array(column[index])[()], self.columns)

    def rows(self, indices: np.ndarray) -> PyTree:
        """These examples as one batch of numbers."""
        if self.is_in_memory:
            return jax.tree.map(lambda column: column[indices], self._numbers)
        return as_arrays(jax.tree.map(lambda column: _read_rows(column, indices), self.columns))

    @functools.cached_property
    def _numbers(self) -> PyTree:
        return as_arrays(self.columns)


def _read_rows(column: Any, indices: np.ndarray) -> np.ndarray:
    """By slices, the one kind of index that all arrays on disk take."""
    wanted, places = np.unique(indices, return_inverse=True)
    runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
    pieces = [column[int(run[0]) : int(run[-1]) + 1] for run in runs]
    return (np.ma.concatenate if np.ma.isMaskedArray(pieces[0]) else np.concatenate)(pieces)[places]


def _plain_dicts(columns: PyTree) -> PyTree:
    return {key: _plain_dicts(value) for key, value in columns.items()} if isinstance(columns, Mapping) else columns


def _column(path: jax.tree_util.KeyPath, values: Any) -> Any:
    if is_on_disk(values):
        return values
    warn_if_masked(path, values)
    try:
        column = np.asarray(values)
    except ValueError:
        raise InputError(
            f"The rows of {name_of(path)!r} have different shapes (ragged). "
            "Pad them to one shape, or pass a list of examples and a collate function."
        ) from None
    if not column.ndim:
        raise InputError(f"The data's field {name_of(path)!r} is a single value. Each field needs one row per example.")
    return column


class Mapped:
    def __init__(self, source: Any, transform: Transform) -> None:
        self.source, self.transform = source, transform

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Any:
        """The example as evaluation with seed 0 sees it."""
        index = range(len(self))[index]
        return read(self, index, (0, 0, index))


def map(source: Any, fn: Transform) -> Mapped:
    """Data whose examples are `fn(example, rng)`, computed as they are loaded.

    `rng` is a NumPy generator keyed by the seed, the epoch and the example's position. Draw from nothing else: a global
    generator gives other results on other worker and host counts.
    """
    return Mapped(as_source(source, may_be_empty=True), fn)


def as_source(data: Any, *, may_be_empty: bool = False) -> Any:
    if isinstance(data, Mapping) or is_array(data):
        data = Arrays(data)
    elif isinstance(data, tuple) and len(data) > 1 and all(is_array(x) and np.ndim(x) for x in data):
        raise InputError(
            "A tuple of arrays could be fields or examples. Pass a dict like {'x': x, 'y': y}, or a list of examples."
        )
    elif isinstance(data, str | bytes) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise InputError(
            f"Data must be a dict of arrays or have __len__ and __getitem__, but this is a {type(data).__name__}. "
            "Pass the data set itself, not a path, an iterator or a loader."
        )
    if not may_be_empty and not len(data):
        raise InputError("The data is empty: it has no examples. Check its path and any filter or split.")
    return data


def read(source: Any, index: int, key: tuple[int, int, int]) -> Any:
    """One example. Nested maps draw in turn from one generator, keyed by (seed, epoch, position)."""
    transforms = []
    while isinstance(source, Mapped):
        transforms.append(source.transform)
        source = source.source
    example = source[index]
    if transforms:
        rng = np.random.default_rng(key)
        for transform in reversed(transforms):
            example = transform(example, rng)
    return example


def name_of_example(source: Any, index: int) -> str:
    """Its index, and its path if the source knows one."""
    path = None
    with contextlib.suppress(Exception):  # Whatever broke a read may break this too.
        path = _describe(source, index)
    return f"{index} ({path})" if path else str(index)


def why_unreadable(source: Any, index: int, error: Exception) -> str:
    return f"Example {name_of_example(source, index)} can't be read: {type(error).__name__}: {error}"


def _describe(source: Any, index: int) -> str | None:
    while isinstance(source, Mapped):
        source = source.source
    if callable(getattr(source, "describe", None)):
        return str(source.describe(index))
    item = source[index] if isinstance(source, list | tuple) else None
    return str(item) if isinstance(item, str) or hasattr(item, "__fspath__") else None


def data_fingerprint(source: Any) -> dict[str, str]:
    """Digests of all that is in memory, and of the first few examples of what has to be loaded."""
    digests = {"length": str(len(source))}
    base = source
    while isinstance(base, Mapped):
        base = base.source
    if isinstance(base, Arrays):
        digests["arrays"] = fingerprint(base.columns)
    elif isinstance(base, list | tuple) and all(is_field(x) or is_array(x) for x in jax.tree.leaves(base[0])):
        digests["examples"] = fingerprint([fingerprint(example) for example in base])
    if source is not base or len(digests) == 1:
        for index in range(min(len(source), 3)):
            with contextlib.suppress(Exception):  # An unreadable example is reported when its turn comes.
                digests[f"example {index}"] = fingerprint(as_arrays(read(source, index, (0, 0, index))))
    return digests
