"""JAX computes in 32 bits unless told otherwise. Wider fields are narrowed here, where a loss of values can be seen."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxpar._trees import PyTree, name_of

_EXACT_INTEGERS = 2.0**24  # In float32.
_FIX = 'Keep the field out of the step, make it fit, or use precision="float64".'


@dataclass(frozen=True)
class Change:
    """What narrowing did to a field. It matters only if the step reads the field."""

    field: str
    message: str
    is_fatal: bool


def fits_in_32_bits(data: PyTree) -> bool:
    return all(leaf.dtype.itemsize <= 4 and leaf.dtype.isnative for leaf in jax.tree.leaves(data))


def narrowed(data: PyTree, *, wide: bool, thorough: bool) -> tuple[PyTree, list[Change]]:
    """The arrays in types that the devices hold.

    Args:
        wide: Whether they hold 64 bits.
        thorough: Also looks for rows that rounding makes alike, which costs several passes.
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
            changed = _changed(values, result, thorough) if values.size else None
        if changed is not None and changed.any():
            old, new, name = values[changed].flat[0], result[changed].flat[0], name_of(path)
            field = f"The field {name!r}" if name else "The data"
            text = f"{field} holds {values.dtype} values that {result.dtype} can't: {old} becomes {new.item()}. {_FIX}"
            changes.append(Change(name, text, is_fatal=kind in "iu"))
        return result

    if fits_in_32_bits(data):
        return data, changes
    return jax.tree.map_with_path(narrow, data), changes


def _changed(values: np.ndarray, result: np.ndarray, thorough: bool) -> np.ndarray | None:
    """Where values differ by more than the rounding that any float gets."""
    if values.dtype.kind in "iu":
        return result != values
    size = np.abs(result)
    if not thorough and not (size >= _EXACT_INTEGERS).any():
        return None
    error = np.abs(values - result)
    spread = np.abs(values - values[:1]).max(0)
    # Whole numbers may be ids or seconds. Of others, only those count that are large for how little they differ.
    large = (error >= 0.5) & ((values == np.round(values)) | (error > 1e-6 * spread) & (spread > 0))
    large = large & (result.real.itemsize == 4) | np.isinf(size) & np.isfinite(values)
    if not thorough:
        return large
    # Not rows that differ by rounding alone, nor the tail of a curve that fades to zero.
    blurred = (error > 0.01 * spread) & (spread > 1e-12 * size) & ((size > 1e-30) | ~size.any())
    return large | blurred
