"""Per-point networks: dense, batch norm and ReLU on the last axis."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx


class Segmentation(NamedTuple):
    """What every model returns."""

    log_probabilities: jax.Array
    """`[batch, points, parts]`, at least float32."""
    feature_transform: jax.Array | None = None
    """PointNet's `[batch, 128, 128]` matrices, which the loss keeps near to orthogonal."""


def dense(inputs: int, outputs: int, rngs: nnx.Rngs, *, xavier: bool = False) -> nnx.Linear:
    """A dense layer that starts as PyTorch's does, or from Xavier-normal weights and a zero bias."""
    if xavier:
        return nnx.Linear(inputs, outputs, kernel_init=_xavier_normal, rngs=rngs)

    def uniform(key: jax.Array, shape: Sequence[int], dtype: Any) -> jax.Array:
        return _draw(jax.random.uniform, key, shape, dtype, 2 / math.sqrt(inputs), -1 / math.sqrt(inputs))

    return nnx.Linear(inputs, outputs, kernel_init=uniform, bias_init=uniform, rngs=rngs)


def _xavier_normal(key: jax.Array, shape: Sequence[int], dtype: Any) -> jax.Array:
    return _draw(jax.random.normal, key, shape, dtype, math.sqrt(2 / sum(shape)), 0.0)


def _draw(
    sample: Callable[..., jax.Array], key: jax.Array, shape: Sequence[int], dtype: Any, scale: float, shift: float
) -> jax.Array:
    # Each new shape of draw takes half a second to compile, and these models have dozens: draw a few sizes and cut.
    size = math.prod(shape)
    values = sample(key, (max(2**18, 1 << (size - 1).bit_length()),), dtype) * scale + shift
    return jax.lax.slice(values, [0], [size]).reshape(shape)


def widen(x: jax.Array, dtype: Any = None) -> jax.Array:
    """Casts to float32, or to `dtype` where that is wider."""
    return x.astype(jnp.promote_types(dtype or x.dtype, jnp.float32))


class Mlp(nnx.Module):
    """Dense, batch norm and ReLU for each width, over `[batch, ..., inputs]`."""

    def __init__(
        self, inputs: int, widths: Sequence[int], rngs: nnx.Rngs, *, xavier: bool = False, last_relu: bool = True
    ) -> None:
        sizes = itertools.pairwise([inputs, *widths])
        self.dense = nnx.List([dense(before, after, rngs, xavier=xavier) for before, after in sizes])
        self.norms = nnx.List([nnx.BatchNorm(width, momentum=0.9, rngs=rngs) for width in widths])
        self.last_relu = last_relu

    def __call__(self, *inputs: jax.Array) -> jax.Array:
        """The network on `inputs`, joined on channels."""
        projected = self.project(*inputs)
        return self._activate(self._first_layers(projected, len(self.dense))).reshape(*projected.shape[:-1], -1)

    def project(self, *inputs: jax.Array, start: int = 0) -> jax.Array:
        """What `inputs`, as the channels from `start` on, add to the first dense layer's output.

        They are never joined, so one that all points share (`[batch, 1, channels]`) is multiplied once.
        """
        terms = []
        for x in inputs:
            end = start + x.shape[-1]
            product = self._product(x.reshape(-1, x.shape[-1]), self.dense[0].kernel[start:end])
            terms.append(product.reshape(*x.shape[:-1], -1))
            start = end
        return functools.reduce(jnp.add, terms)

    def pool(self, projected: jax.Array) -> jax.Array:
        """The maximum of the output over the last axis but one, from the sum of every input's `project`.

        The last batch norm and ReLU are monotonic in each channel, so they are applied after the maximum, to far fewer
        values. The statistics stay those of all values: two stand-in rows per shape carry its mean and variance.
        Needs two layers or more.
        """
        last, norm = self.dense[-1], self.norms[-1]
        assert norm.scale is not None and last.bias is not None
        shapes, members = len(projected), projected.shape[-2]
        hidden = nnx.relu(self._first_layers(projected, len(self.dense) - 1))
        # Where the scale is negative, the lowest value becomes the highest.
        sign = jnp.where(norm.scale[...] < 0, -1, 1)
        x = self._product(hidden, last.kernel[...] * sign).reshape(shapes, -1, last.out_features)
        highest = x.reshape(shapes, -1, members, last.out_features).max(2)
        rows = jnp.concatenate([_stand_ins(widen(x)), highest], 1) * sign + last.bias[...]
        normalised = norm(rows, mask=jnp.arange(rows.shape[1])[None, :, None] < 2)[:, 2:]
        return self._activate(normalised).reshape(*projected.shape[:-2], -1)

    def _first_layers(self, projected: jax.Array, count: int) -> jax.Array:
        """The output of batch norm number `count`, as a matrix: XLA's CPU kernels are fastest on those."""
        assert self.dense[0].bias is not None
        x = self.norms[0](projected.reshape(-1, projected.shape[-1]) + self.dense[0].bias[...])
        for layer in range(1, count):
            x = self.norms[layer](self.dense[layer](nnx.relu(x)))
        return x

    def _product(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        first = self.dense[0]
        return jnp.matmul(*first.promote_dtype((x, kernel), dtype=first.dtype))

    def _activate(self, x: jax.Array) -> jax.Array:
        return nnx.relu(x) if self.last_relu else x


def _stand_ins(x: jax.Array) -> jax.Array:
    """`[batch, 2, channels]`, with the mean and variance that `[batch, n, channels]` has along its second axis."""
    mean = x.mean(1)
    deviation = safe_sqrt(jnp.square(x).mean(1) - jnp.square(mean))
    return jnp.stack([mean - deviation, mean + deviation], 1)


def safe_sqrt(x: jax.Array) -> jax.Array:
    """The square root, with value and gradient 0 where `x` is not positive."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))
