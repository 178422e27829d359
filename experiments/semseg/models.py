"""Both networks map uint8 images, `[batch, height, width, 3]`, to logits of the same height and width."""

import math
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from experiments.shared.layers import at_least_float32, conv_norm, normal, normalise
from jaxpar.models import ResNet


def _conv(inputs: int, outputs: int, kernel: int, rngs: nnx.Rngs, *, gain: float = 2.0) -> nnx.Conv:
    deviation = math.sqrt(gain / (kernel * kernel * inputs))
    return nnx.Conv(inputs, outputs, (kernel, kernel), kernel_init=normal(deviation), rngs=rngs)


class Double(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.convs = nnx.List([_conv(channels, outputs, 3, rngs) for channels in (inputs, outputs)])
        self.norms = nnx.List([nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs) for _ in self.convs])

    def __call__(self, x: jax.Array) -> jax.Array:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = nnx.relu(norm(conv(x)))
        return x


class UNet(nnx.Module):
    """PaddleSeg's UNet: bilinear upsampling, so sides need not divide by 16."""

    def __init__(self, classes: int, width: int, rngs: nnx.Rngs) -> None:
        down = [3, width, 2 * width, 4 * width, 8 * width, 8 * width]
        self.backbone = nnx.List([Double(*channels, rngs) for channels in pairwise(down)])
        up = [8 * width, 4 * width, 2 * width, width, width]
        self.decoder = nnx.List([Double(2 * inputs, outputs, rngs) for inputs, outputs in pairwise(up)])
        self.head = _conv(width, classes, 3, rngs, gain=0.1)

    def __call__(self, images: jax.Array) -> jax.Array:
        x, skips = self.backbone[0](images.astype(jnp.float32) / 127.5 - 1), []
        for stage in self.backbone[1:]:
            skips.append(x)
            x = stage(_halved(x))
        for stage, skip in zip(self.decoder, reversed(skips), strict=True):
            x = stage(jnp.concatenate([_resize_by_corners(x, *skip.shape[1:3]), skip], -1))
        return at_least_float32(self.head(x))


class Pyramid(nnx.Module):
    """A ResNet's four stages, added from the coarsest to the finest, which has a quarter of the resolution."""

    def __init__(self, backbone: ResNet, classes: int, rngs: nnx.Rngs) -> None:
        self.backbone = backbone
        width = backbone.channels[0]
        self.laterals = nnx.List([conv_norm(channels, width, 1, 1, rngs) for channels in backbone.channels])
        self.blends = nnx.List([conv_norm(width, width, 3, 1, rngs) for _ in backbone.channels[1:]])
        self.head = _conv(width, classes, 1, rngs, gain=0.1)

    def __call__(self, images: jax.Array) -> jax.Array:
        maps = self.backbone(normalise(images))
        *finer, x = (nnx.relu(lateral(features)) for lateral, features in zip(self.laterals, maps, strict=True))
        for blend, skip in zip(self.blends, reversed(finer), strict=True):
            x = nnx.relu(blend(skip + jax.image.resize(x, skip.shape, "bilinear")))
        logits = at_least_float32(self.head(x))
        return jax.image.resize(logits, (*images.shape[:3], logits.shape[-1]), "bilinear")


def _halved(x: jax.Array) -> jax.Array:
    """A max pool in float16 would make XLA gather the batch, as in the ResNet's stem."""
    return nnx.max_pool(at_least_float32(x) if x.dtype == jnp.float16 else x, (2, 2), (2, 2)).astype(x.dtype)


def _resize_by_corners(x: jax.Array, height: int, width: int) -> jax.Array:
    """Bilinear, with the corner pixels' centres aligned, which `jax.image.resize` can't do."""

    def weights(old: int, new: int) -> jax.Array:
        return jnp.asarray(np.maximum(1 - abs(np.linspace(0, old - 1, new)[:, None] - np.arange(old)), 0), x.dtype)

    return jnp.einsum("Hh,bhwc,Ww->bHWc", weights(x.shape[1], height), x, weights(x.shape[2], width))
