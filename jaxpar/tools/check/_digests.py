"""Two numbers for each row of each layer's input and output, to tell where two runs first part."""

import jax
import jax.numpy as jnp

from jaxpar.parallel import sum_type


class Digests:
    """
    Attributes:
        places: In call order, a description of each array and what must match for two runs' arrays to be comparable.
        numbers: `[rows, 2]` for each of them: a fixed projection, and the row's norm.
    """

    def __init__(self, rows: int) -> None:
        self.places: list[tuple[str, tuple[int, ...]]] = []
        self.numbers: list[jax.Array] = []
        self._rows = rows

    def note(self, place: str, array: jax.Array) -> jax.Array:
        if jnp.issubdtype(array.dtype, jnp.number) and array.size > 0 and len(array) % self._rows == 0:
            rows = jax.lax.stop_gradient(array).real.reshape(self._rows, -1).astype(sum_type(array.real.dtype))
            rows = jnp.where(jnp.isfinite(rows), rows, 0)
            projection = (rows * jnp.sin(12.9898 * jnp.arange(1, rows.shape[1] + 1, dtype=rows.dtype))).sum(1)
            self.places.append((place, (len(array) // self._rows, *array.shape[1:])))
            self.numbers.append(jnp.stack([projection, jnp.linalg.norm(rows, axis=1)], 1))
        return array
