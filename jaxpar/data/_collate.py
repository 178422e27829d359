"""Joins examples into a batch of types that devices hold, with errors that name the example and the field."""

import functools
import logging
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxpar._errors import InputError
from jaxpar._trees import PyTree, name_of, named_leaves

_log = logging.getLogger("jaxpar")

_EXACT_INTEGERS = 2.0**24  # In float32.
_LARGE = 1024.0  # Years, seconds of a day and Julian dates are beyond it.
_CLOSE = 2.0**-21  # As a share of their size, float32 keeps at most three bits of such a difference.
_FIX = (
    'Subtract an offset such as the first time, keep the field out of the step, or use precision="float64". '
    "If the loss of those digits does no harm, cast the field yourself."
)


def is_field(value: object) -> bool:
    """Tells a field from a container of fields. A list of numbers is one array, not a pytree of many."""
    while isinstance(value, list) and value and value[0] is not None:
        value = value[0]
    return isinstance(value, numbers.Number | np.generic | str | bytes | list)


def as_arrays(example: Any) -> PyTree:
    """Makes an example's fields NumPy arrays. Text and other objects, which no device can hold, become None."""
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


def stacked(examples: Sequence[PyTree], name: Callable[[int], str]) -> PyTree:
    """Stacks examples that `as_arrays` has converted. `name(n)` names the n-th in an error."""
    try:
        return jax.tree.map(lambda *rows: np.stack(rows), *examples)
    except (ValueError, TypeError) as error:
        for number, example in enumerate(examples):
            if shapes_of(example) != shapes_of(examples[0]):
                check_alike(shapes_of(example), f"example {name(number)}", shapes_of(examples[0]), f"example {name(0)}")
        raise InputError(f"The examples are ragged: they don't share one structure ({error}).") from None


def gaps_in(example: PyTree) -> list[str]:
    """Names the fields that hold no numbers, in an example that `as_arrays` has converted."""
    if not any(leaf is None for leaf in jax.tree.leaves(example, is_leaf=_is_none)):  # Paths are slow to make.
        return []
    return [name_of(path) for path, leaf in jax.tree.leaves_with_path(example, is_leaf=_is_none) if leaf is None]


def _is_none(value: object) -> bool:
    return value is None


def plain_columns(examples: Sequence[Any]) -> dict[Any, np.ndarray | None] | None:
    """Stacks flat dicts of numbers or text a column at a time, which is fast. For other examples it returns None."""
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
    """Converts what a user's collate function returned, and checks that it has one row per example."""
    batch = as_arrays(collated)
    for name, shape in shapes_of(batch).items():
        if shape[:1] != (rows,):
            raise InputError(
                f"collate got {rows} examples but gave {name!r} the shape {shape}. Every array needs one row for each "
                "example; jaxpar pads the rows itself."
            )
    return batch


@dataclass(frozen=True)
class Change:
    """What narrowing did to a field. It is an error if the step reads the field."""

    field: str
    message: str


def fits_in_32_bits(data: PyTree) -> bool:
    return all(leaf.dtype.itemsize <= 4 and leaf.dtype.isnative for leaf in jax.tree.leaves(data))


def narrowed(data: PyTree, *, wide: bool, is_first: bool) -> tuple[PyTree, list[Change]]:
    """Casts arrays to the types that devices hold, and reports the fields that lose values by it.

    JAX computes in 32 bits unless told otherwise, and would narrow wider fields in silence.

    Args:
        wide: Whether the devices hold 64 bits.
        is_first: Whether it is the first batch, the only one whose small floats are compared.
    """
    changes: list[Change] = []

    def narrow(path: jax.tree_util.KeyPath, values: Any) -> Any:
        kind = values.dtype.kind
        size = (8 if wide else 4) * (2 if kind == "c" else 1)
        if values.dtype.itemsize <= size:
            return values if values.dtype.isnative else np.asarray(values, values.dtype.newbyteorder("="))
        values = np.asarray(values)
        with np.errstate(all="ignore"):
            result = values.astype(f"{kind}{size}")
            changed = _changed(values, result, is_first) if values.size else None
        if changed is not None and changed.any():
            old, new, name = values[changed].flat[0], result[changed].flat[0], name_of(path)
            field = f"The field {name!r}" if name else "The data"
            text = f"{field} holds {values.dtype} values that {result.dtype} can't: {old} becomes {new.item()}. {_FIX}"
            changes.append(Change(name, text))
        return result

    if fits_in_32_bits(data):
        return data, changes
    return jax.tree.map_with_path(narrow, data), changes


def _changed(values: np.ndarray, result: np.ndarray, is_first: bool) -> np.ndarray | None:
    """Marks the values that differ by more than the rounding that any float gets."""
    if values.dtype.kind in "iu":
        return result != values
    size = np.abs(result)
    if not is_first and not (size >= _LARGE).any():
        return None
    overflows = np.isinf(size) & np.isfinite(values)
    if result.real.itemsize > 4:
        return overflows
    error = np.abs(values - result)
    vanishes = (error > 0) & is_first & ~size.any()
    # A curve that levels off does no harm. Its small values come close in a later batch, or near 0 or 1.
    compared = (size >= _LARGE) | is_first & (size > 1e-30) & (np.abs(size - 1) > 1e-4)
    return overflows | vanishes | _lose_units(values, size, error) | (error > 0) & _blur(values, size, compared)


def _lose_units(values: np.ndarray, size: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Marks values that move by 0.5 or more, if they are whole, like ids, or large for how little they differ."""
    if not (size >= _EXACT_INTEGERS).any():
        return np.zeros(values.shape, bool)
    is_whole = ~(np.abs(values - np.round(values)) > 0).any(0) & (size < 2.0**53)
    spread = np.fmax.reduce(values.real) - np.fmin.reduce(values.real)
    is_no_chance = (np.abs(np.diff(values, axis=0)) > 0).sum(0) >= 7
    return (error >= 0.5) & (is_whole | is_no_chance & (error > 1e-6 * spread))


def _blur(values: np.ndarray, size: np.ndarray, compared: np.ndarray) -> np.ndarray:
    """Marks values if most neighbours, down a column or along an axis of the examples, are too close for float32.

    A few are that close by chance in any large array, and so may be the only pair of a batch of two rows.
    """
    found = np.zeros(values.shape, bool)
    for axis in range(values.ndim if compared.any() else 0):
        later, over = (slice(None),) * axis + (slice(1, None),), None if axis else 0
        gaps, sizes = np.abs(np.diff(values, axis=axis)), size[later]
        differ = compared[later] & (gaps > 1e-12 * sizes)
        close = differ & (gaps <= _CLOSE * sizes)
        count = close.sum(over)
        is_blurred = (2 * count >= differ.sum(over)) & ((count >= 3) | (sizes >= _EXACT_INTEGERS))
        found[later] |= close & is_blurred
        found[(slice(None),) * axis + (slice(-1),)] |= close & is_blurred
    return found
