"""JAX computes in 32 bits unless told otherwise. Wider fields are narrowed here, where a loss of values can be seen."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxpar._trees import PyTree, name_of

_EXACT_INTEGERS = 2.0**24  # In float32.
_LARGE = 1024.0  # Years, seconds of a day and Julian dates are beyond it.
_CLOSE = 2.0**-21  # As a share of their size, float32 keeps at most three bits of such a difference.
_FIX = (
    'Subtract an offset such as the first time, keep the field out of the step, or use precision="float64". '
    "If the loss of those digits does no harm, cast the field yourself."
)


@dataclass(frozen=True)
class Change:
    """What narrowing did to a field. It is an error if the step reads the field."""

    field: str
    message: str


def fits_in_32_bits(data: PyTree) -> bool:
    return all(leaf.dtype.itemsize <= 4 and leaf.dtype.isnative for leaf in jax.tree.leaves(data))


def narrowed(data: PyTree, *, wide: bool, is_first: bool) -> tuple[PyTree, list[Change]]:
    """The arrays in types that the devices hold.

    Args:
        wide: Whether they hold 64 bits.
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
    """Where values differ by more than the rounding that any float gets."""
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
    """Whole numbers may be ids or seconds. Of others, only those count that are large for how little they differ."""
    if not (size >= _EXACT_INTEGERS).any():
        return np.zeros(values.shape, bool)
    is_whole = ~(np.abs(values - np.round(values)) > 0).any(0) & (size < 2.0**53)
    spread = np.fmax.reduce(values.real) - np.fmin.reduce(values.real)
    is_no_chance = (np.abs(np.diff(values, axis=0)) > 0).sum(0) >= 7
    return (error >= 0.5) & (is_whole | is_no_chance & (error > 1e-6 * spread))


def _blur(values: np.ndarray, size: np.ndarray, compared: np.ndarray) -> np.ndarray:
    """Where most neighbours are too close for float32: down a column, or along an axis of the examples.

    A few are by chance in any large array, and so may be the only pair of a batch of two rows.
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
