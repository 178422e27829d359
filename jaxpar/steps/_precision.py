"""Compute types, and the dynamic loss scale that float16 needs."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxpar._errors import InputError, check_choice

# float32 leaves the layers alone: with float32 weights they compute in float32 anyway.
_COMPUTE_TYPES = {"float32": None, "bfloat16": jnp.bfloat16, "float16": jnp.float16, "float64": jnp.float64}
_GROWTH_INTERVAL = 2000
_LARGEST_SCALE = 2.0**24


class LossScale(NamedTuple):
    """Halves after a skipped step and doubles after 2,000 good ones in a row."""

    factor: Any
    good_steps: Any

    def after(self, applied: jax.Array) -> "LossScale":
        good_steps = jnp.where(applied, self.good_steps + 1, 0)
        grow = good_steps >= _GROWTH_INTERVAL
        factor = jnp.where(applied, jnp.where(grow, self.factor * 2, self.factor), self.factor / 2)
        return LossScale(jnp.clip(factor, 1, _LARGEST_SCALE), jnp.where(grow, 0, good_steps))


@dataclass(frozen=True)
class Precision:
    name: str

    def __post_init__(self) -> None:
        check_choice("precision", self.name, _COMPUTE_TYPES)

    @property
    def compute_type(self) -> DTypeLike | None:
        return _COMPUTE_TYPES[self.name]

    def first_loss_scale(self) -> LossScale | None:
        return LossScale(np.float32(2**15), np.int32(0)) if self.name == "float16" else None

    def master(self, weight: Any, name: str) -> np.ndarray:
        """A weight as the state keeps it: on the host for now, and at least float32 if it is a float."""
        if isinstance(weight, jax.ShapeDtypeStruct):
            raise InputError("The model's weights have shapes but no values. Build it outside nnx.eval_shape.")
        array = np.asarray(weight)
        dtype = array.dtype
        if jnp.issubdtype(dtype, jnp.floating):
            dtype = jnp.promote_types(dtype, np.float64 if self.name == "float64" else np.float32)
        master = array.astype(jax.dtypes.canonicalize_dtype(dtype), copy=False)
        if master is not array and dtype.kind in "iu" and (master != array).any():
            raise InputError(f'The model\'s {name!r} holds integers beyond 32 bits. Use precision="float64" for them.')
        return master

    def scope(self) -> AbstractContextManager[Any]:
        """float64 is switched on only around jaxpar's own work, so the rest of the program keeps its types."""
        return jax.enable_x64(True) if self.name == "float64" else contextlib.nullcontext()

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except TypeError as error:
            if self.compute_type is not None and self.name in str(error):
                error.add_note(
                    f"precision={self.name!r} makes layers, or a plain pytree's weights, {self.name}, but never casts "
                    "the batch. Cast the input, or the loop's carry, to the type that it meets."
                )
            raise

    def scoped(self, jitted: Any) -> Any:
        return _Float64Step(jitted) if self.name == "float64" else jitted


@dataclass(frozen=True)
class _Float64Step:
    jitted: Any

    def __call__(self, *args: Any) -> Any:
        return self._call(self.jitted, args)

    def lower(self, *args: Any) -> Any:
        return self._call(self.jitted.lower, args)

    def trace(self, *args: Any) -> Any:
        return self._call(self.jitted.trace, args)

    @staticmethod
    def _call(fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        with jax.enable_x64(True):
            return fn(*args)
