"""Small pieces that the detector, the classifiers and the writer share."""

import itertools
from collections.abc import Sequence

import jax
from flax import nnx

from experiments.shared.layers import normal


def linear(inputs: int, outputs: int, rngs: nnx.Rngs, deviation: float | None = None) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, kernel_init=normal(deviation or inputs**-0.5), rngs=rngs)


class Mlp(nnx.Module):
    """Dense layers with a ReLU between each two."""

    def __init__(self, widths: Sequence[int], rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([linear(*pair, rngs) for pair in itertools.pairwise(widths)])

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers[:-1]:
            x = nnx.relu(layer(x))
        return self.layers[-1](x)


def take(array: jax.Array, places: jax.Array) -> jax.Array:
    """Each row's own `places`, `[rows, n]`, along the second axis of `array`."""
    return jax.vmap(lambda own, chosen: own[chosen])(array, places)
