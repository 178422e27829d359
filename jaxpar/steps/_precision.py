"""Compute types, and the dynamic loss scale that float16 needs."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxpar._errors import check_choice
from jaxpar.backend import float32_products

# float32 leaves the layers alone: with float32 weights they compute in float32 anyway.
_COMPUTE_TYPES = {"float32": None, "bfloat16": jnp.bfloat16, "float16": jnp.float16, "float64": jnp.float64}
_GROWTH_INTERVAL = 2000
_LARGEST_SCALE = 2.0**24


class LossScale(NamedTuple):
    """The factor on a float16 loss. It halves after a skipped step and doubles after 2,000 good ones in a row."""

    factor: Any
    good_steps: Any

    def after(self, applied: jax.Array) -> "LossScale":
        good_steps = jnp.where(applied, self.good_steps + 1, 0)
        grow = good_steps >= _GROWTH_INTERVAL
        factor = jnp.where(applied, jnp.where(grow, self.factor * 2, self.factor), self.factor / 2)
        return LossScale(jnp.clip(factor, 1, _LARGEST_SCALE), jnp.where(grow, 0, good_steps))


@dataclass(frozen=True)
class Precision:
    """The types that a step computes in.

    Attributes:
        name: The option `precision`.
        matmul: JAX's precision for products and convolutions of float32. None leaves JAX's own setting.
    """

    name: str
    matmul: str | None = None

    def __post_init__(self) -> None:
        check_choice("precision", self.name, _COMPUTE_TYPES)
        if self.matmul is not None:
            check_choice("matmul_precision", self.matmul, ("default", "high", "highest"))

    def describe(self, platform: str) -> str:
        if self.name != "float32":
            return self.name
        inputs = float32_products(platform, self.matmul or jax.config.values["jax_default_matmul_precision"])
        return self.name if inputs is None else f"float32 with products in {inputs}"

    def products(self) -> AbstractContextManager[Any]:
        """Sets the precision of products. Steps are traced inside it."""
        return contextlib.nullcontext() if self.matmul is None else jax.default_matmul_precision(self.matmul)

    @property
    def compute_type(self) -> DTypeLike | None:
        return _COMPUTE_TYPES[self.name]

    def first_loss_scale(self) -> LossScale | None:
        return LossScale(np.float32(2**15), np.int32(0)) if self.name == "float16" else None

    def stored_type(self, weight: Any, *, frozen: bool = False) -> np.dtype:
        """Floats are kept in at least float32, where small updates aren't rounded away. Frozen ones get none."""
        dtype = weight.dtype if hasattr(weight, "dtype") else np.asarray(weight).dtype
        if jnp.issubdtype(dtype, jnp.floating) and (self.name == "float64" or not frozen):
            dtype = np.float64 if self.name == "float64" or dtype == np.float64 else np.float32
        return jax.dtypes.canonicalize_dtype(dtype)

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
