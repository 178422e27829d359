"""Joining examples into a batch, with errors that name the example and the field that doesn't fit."""

import functools
import logging
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxpar._errors import InputError
from jaxpar._trees import PyTree, name_of, named_leaves

_log = logging.getLogger("jaxpar")


def is_field(value: object) -> bool:
    """A list of numbers is one array, not a pytree of many."""
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, numbers.Number | np.generic | str | bytes | list)


def as_arrays(example: Any) -> PyTree:
    """The example with NumPy arrays as its leaves. Text and other objects, which no device can hold, become None."""
    if isinstance(example, Mapping) and not isinstance(example, dict):
        example = dict(example)
    return jax.tree.map_with_path(_as_array, example, is_leaf=is_field)


def _as_array(path: jax.tree_util.KeyPath, value: Any) -> PyTree:
    refuse_masked(path, value)
    try:
        array = np.asarray(value)
    except ValueError:
        array = None
    if array is None or (array.dtype == object and array.size and np.ndim(array.flat[0])):
        raise InputError(f"The field {name_of(path)!r} is ragged: its rows have different shapes. Pad it to one shape.")
    if array.dtype.names:
        return {name: _as_array((*path, jax.tree_util.DictKey(name)), array[name]) for name in array.dtype.names}
    if array.dtype.kind in "OSUTMm" or array.dtype.type is np.void:
        _warn_left_out(name_of(path))
        return None
    return array


@functools.cache
def _warn_left_out(field: str) -> None:
    _log.warning("The field %r holds no numbers, so batches have None in its place.", field)


def refuse_masked(path: jax.tree_util.KeyPath, value: Any) -> None:
    """NumPy drops the mask when it joins arrays, and what lies under it would pass for data."""
    parts = value if isinstance(value, list) and _has_masked_type(value) else [value]
    if any(map(np.ma.is_masked, filter(np.ma.isMaskedArray, parts))):
        raise InputError(
            f"The field {name_of(path)!r} is a masked array, and a step would get the values without the mask. Pass "
            "array.filled(0), and the mask as a field of its own."
        )


def _has_masked_type(values: list[Any]) -> bool:
    return any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, values)))


def shapes_of(tree: PyTree, skip_axes: int = 0) -> dict[str, tuple[int, ...]]:
    return {name: leaf.shape[skip_axes:] for name, leaf in named_leaves(tree).items()}


def check_alike(shapes: Mapping[str, Any], where: str, expected: Mapping[str, Any], expected_where: str) -> None:
    if shapes.keys() != expected.keys():
        raise InputError(
            f"The examples are ragged: {where} has the fields {list(shapes)}, but {expected_where} has "
            f"{list(expected)}. Give every example the same fields."
        )
    for name, shape in shapes.items():
        if shape != expected[name]:
            raise InputError(
                f"The examples are ragged: {repr(name) if name else 'the array'} has shape {shape} in {where}, but "
                f"{expected[name]} in {expected_where}. Pad or crop them to one shape, or pass collate= to join them."
            )


def stack(examples: Sequence[Any], indices: Sequence[int]) -> PyTree:
    """The default collate function."""
    if (columns := _plain_columns(examples)) is not None:
        return columns
    arrays = [as_arrays(example) for example in examples]
    try:
        return jax.tree.map(lambda *rows: np.stack(rows), *arrays)
    except (ValueError, TypeError) as error:
        for index, example in zip(indices, arrays, strict=True):
            check_alike(shapes_of(example), f"example {index}", shapes_of(arrays[0]), f"example {indices[0]}")
        raise InputError(f"The examples are ragged: they don't share one structure ({error}).") from None


def _plain_columns(examples: Sequence[Any]) -> dict[Any, np.ndarray | None] | None:
    """The same result a column at a time, which is several times as fast. None unless all are like, flat dicts."""
    first = examples[0]
    if type(first) is not dict or not all(type(each) is dict and each.keys() == first.keys() for each in examples):
        return None
    columns: dict[Any, np.ndarray | None] = {}
    for name, value in first.items():
        values = [example[name] for example in examples]
        if all(type(each) in (str, bytes) for each in values):
            _warn_left_out(str(name))
            columns[name] = None
            continue
        if not (is_field(value) or all(type(each) is np.ndarray for each in values)) or _has_masked_type(values):
            return None
        try:
            column = columns[name] = np.array(values)
        except (ValueError, TypeError):
            return None
        if column.dtype.kind not in "biufc":
            return None
    return columns


def checked(collated: Any, rows: int) -> PyTree:
    """What a user's collate function returned, as arrays with one row per example."""
    batch = as_arrays(collated)
    for name, shape in shapes_of(batch).items():
        if shape[:1] != (rows,):
            raise InputError(
                f"collate got {rows} examples but gave {name!r} the shape {shape}. Every array needs one row for each "
                "example; jaxpar pads the rows itself."
            )
    return batch
