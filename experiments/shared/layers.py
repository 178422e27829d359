"""What the image models share. A run's seed stands for the way that weights are drawn here, so it must not change."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxpar

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def normal(deviation: float) -> Callable[..., jax.Array]:
    """An initializer that draws with NumPy, so not under `jit`. JAX's would compile for up to a second per shape."""

    def draw(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        return jax.device_put((deviation * rng.standard_normal(shape, np.float32)).astype(dtype))

    return draw


def _he_normal(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
    return normal(math.sqrt(2 / (shape[0] * shape[1] * shape[3])))(key, shape, dtype)


conv_norm = functools.partial(jaxpar.models.ConvNorm, init=_he_normal)
resnet = functools.partial(jaxpar.models.ResNet, init=_he_normal)


def at_least_float32(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def normalise(images: jax.Array, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD) -> Any:
    """Turns uint8 RGB, channels last, into float32 in units of the deviation from the mean."""
    return (images.astype(jnp.float32) / 255 - jnp.asarray(mean, jnp.float32)) / jnp.asarray(std, jnp.float32)
