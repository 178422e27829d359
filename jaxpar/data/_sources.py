"""Sources that are read by index: arrays, and maps over any source. `read` gives one example of any of them."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxpar._errors import InputError, shorten
from jaxpar._trees import PyTree, is_on_disk, name_of, named_leaves, plain_dicts
from jaxpar.data._collate import as_arrays, fits_in_32_bits, refuse_masked
from jaxpar.data._native import MapInOrder, Native, Unsized, native
from jaxpar.data._order import Blocks
from jaxpar.parallel import Selection

Transform = Callable[[Any, np.random.Generator], Any]
Key = tuple[int, int, int]
"""The seed, the epoch and an example's position in it. They decide all random draws for that example."""


def is_array(value: object) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


class Arrays:
    """Equally long arrays, from which a batch is cut with no per-example Python."""

    def __init__(self, columns: PyTree) -> None:
        self.columns = jax.tree.map_with_path(_column, plain_dicts(columns), is_leaf=lambda x: isinstance(x, list))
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
        """Returns these examples as one batch of numbers."""
        if self.is_in_memory:
            columns, structure = self._flat
            return jax.tree.unflatten(structure, [Selection(column, indices) for column in columns])
        return as_arrays(jax.tree.map(lambda column: _read_rows(column, indices), self.columns))

    @functools.cached_property
    def fits(self) -> bool:
        """Whether all its types are known to go to the devices as they are."""
        return self.is_in_memory and fits_in_32_bits(self._flat[0])

    @functools.cached_property
    def _flat(self) -> tuple[list[np.ndarray], Any]:
        return jax.tree.flatten(as_arrays(self.columns))


def _read_rows(column: Any, indices: np.ndarray) -> np.ndarray:
    """Reads rows by slices, the one kind of index that all arrays on disk take."""
    wanted, places = np.unique(indices, return_inverse=True)
    runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
    pieces = [column[int(run[0]) : int(run[-1]) + 1] for run in runs]
    return (np.ma.concatenate if np.ma.isMaskedArray(pieces[0]) else np.concatenate)(pieces)[places]


def _column(path: jax.tree_util.KeyPath, values: Any) -> Any:
    if is_on_disk(values):
        return values
    refuse_masked(path, values)
    may_be_a_set = hasattr(values, "__getitem__") and not (is_array(values) or isinstance(values, list))
    if may_be_a_set and isinstance(next(iter(values), None), Mapping):
        raise InputError(
            f"{name_of(path)!r} is a whole data set, not a field. Pass one split, such as data[{name_of(path)!r}]."
        )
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


class Keyed(Native, ABC):
    """A source whose examples depend on the seed, the epoch and their position, and not on their index alone."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def example(self, index: int, key: Key) -> Any: ...

    def __getitem__(self, index: int) -> Any:
        """Returns the example as evaluation with seed 0 sees it."""
        index = range(len(self))[index]
        return self.example(index, (0, 0, index))


class Mapped(Keyed):
    """What `map` makes of a source with a length. It is read in the same order as that source."""

    def __init__(self, source: Any, transform: Transform) -> None:
        self.source, self.transform = source, transform

    def __len__(self) -> int:
        return len(self.source)

    def example(self, index: int, key: Key) -> Any:
        return read(self, index, key)

    def parts(self) -> dict[str, Any]:
        return native(self.source).parts()

    def streamed(self, map_in_order: MapInOrder) -> Any:
        stream = native(self.source).streamed(map_in_order)
        return stream and mapped(stream, self.transform)

    def prepare(self, map_in_order: MapInOrder) -> None:
        native(self.source).prepare(map_in_order)

    def blocks(self) -> Blocks | None:
        return native(self.source).blocks()

    def fetch(self, indices: np.ndarray) -> None:
        native(self.source).fetch(indices)

    def make_room(self, examples: int) -> None:
        native(self.source).make_room(examples)

    def files(self) -> dict[str, str]:
        return native(self.source).files()


def mapped(source: Any, fn: Transform) -> Any:
    return source.each(lambda inner: Mapped(inner, fn)) if isinstance(source, Unsized) else Mapped(source, fn)


def unmapped(source: Any) -> Any:
    while isinstance(source, Mapped):
        source = source.source
    return source


def _unwrapped(source: Any, index: int) -> tuple[Any, int, list[Transform]]:
    """Returns the source that holds an example, its index there, and the transforms that follow."""
    transforms: list[Transform] = []
    if isinstance(source, Unsized):
        source, index = source.locate(index)
    while isinstance(source, Mapped):
        transforms.insert(0, source.transform)
        source = source.source
    return source, index, transforms


def read(source: Any, index: int, key: Key, rng: np.random.Generator | None = None) -> Any:
    """Reads one example. Nested maps draw in turn from one generator, which `key` seeds unless `rng` is given."""
    source, index, transforms = _unwrapped(source, index)
    example = source.example(index, key) if isinstance(source, Keyed) else source[index]
    for transform in transforms:
        rng = rng or np.random.default_rng(key)
        example = transform(example, rng)
    return example


def name_of_example(source: Any, index: int) -> str:
    """Returns an example's index, with its path if the source knows one."""
    path = None
    with contextlib.suppress(Exception):  # Whatever broke a read may break this too.
        path = where_is(source, index)
    return f"{index} ({path})" if path else str(index)


def why_unreadable(source: Any, index: int, error: Exception) -> str:
    name = name_of_example(source, index)
    # Shards say the place themselves.
    name = str(index) if isinstance(error, InputError) and name == f"{index} ({str(error).split(': ')[0]})" else name
    return f"Example {name} can't be read: {type(error).__name__}: {error}"


def where_is(source: Any, index: int) -> str | None:
    """Returns the example's path, if its source knows one."""
    source, index, _ = _unwrapped(source, index)
    if callable(getattr(source, "describe", None)):
        return str(source.describe(index))
    item = source[index] if isinstance(source, list | tuple) else None
    return str(item) if isinstance(item, str) or hasattr(item, "__fspath__") else None
