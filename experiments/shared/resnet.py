"""The ImageNet ResNets, v1.5 (a bottleneck strides in its 3 x 3), without a head and from stock Flax layers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

# The convolutions in a block, and the blocks in each stage.
ARCHITECTURES = {
    "resnet18": (2, (2, 2, 2, 2)),
    "resnet34": (2, (3, 4, 6, 3)),
    "resnet50": (3, (3, 4, 6, 3)),
    "resnet101": (3, (3, 4, 23, 3)),
    "resnet152": (3, (3, 8, 36, 3)),
}

Mixer = Callable[[jax.Array], jax.Array]


def normal(deviation: float) -> Callable[..., jax.Array]:
    """An initializer that draws with NumPy, so not under `jit`. JAX's would compile for up to a second per shape."""

    def draw(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        return jax.device_put((deviation * rng.standard_normal(shape, np.float32)).astype(dtype))

    return draw


class ConvNorm(nnx.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        stride: int,
        rngs: nnx.Rngs,
        *,
        init: nnx.Initializer | None = None,
    ) -> None:
        self.conv = nnx.Conv(
            inputs,
            outputs,
            (kernel, kernel),
            strides=stride,
            padding=kernel // 2,  # "SAME" would pad one side only at stride 2, unlike PyTorch.
            use_bias=False,
            kernel_init=init or normal(math.sqrt(2 / (kernel * kernel * outputs))),
            rngs=rngs,
        )
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class Block(nnx.Module):
    def __init__(self, inputs: int, width: int, stride: int, convolutions: int, rngs: nnx.Rngs) -> None:
        if convolutions == 2:
            shapes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        else:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)]
        self.channels = shapes[-1][1]
        self.layers = nnx.List([ConvNorm(*shape, rngs) for shape in shapes])
        same_shape = (inputs, stride) == (self.channels, 1)
        self.shortcut = None if same_shape else ConvNorm(inputs, self.channels, 1, stride, rngs)

    def __call__(self, x: jax.Array, mix: Mixer | None) -> jax.Array:
        y = self.layers[0](x if mix is None else mix(x))
        for layer in self.layers[1:]:
            y = layer(nnx.relu(y))
        return nnx.relu(y + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(nnx.Module):
    """Maps normalised images, `[batch, height, width, 3]`, to the feature map of each of four stages.

    Args:
        width: The channels of the stem; the published networks have 64.
        last_stride: 1 keeps the last stage at the resolution of the third. The weights' shapes don't change.

    Attributes:
        channels: Of each stage's output.
    """

    def __init__(self, arch: str, *, width: int = 64, last_stride: int = 2, rngs: nnx.Rngs) -> None:
        convolutions, depths = ARCHITECTURES[arch]
        self.stem = ConvNorm(3, width, 7, 2, rngs)
        stages, channels = [], width
        for number, (depth, stride) in enumerate(zip(depths, (1, 2, 2, last_stride), strict=True)):
            blocks: list[Block] = []
            for _ in range(depth):
                blocks.append(Block(channels, width << number, 1 if blocks else stride, convolutions, rngs))
                channels = blocks[-1].channels
            stages.append(nnx.List(blocks))
        self.stages = nnx.List(stages)
        self.channels = tuple(stage[-1].channels for stage in stages)

    def __call__(self, images: jax.Array, mix: Mixer | None = None) -> list[jax.Array]:
        """`mix` changes the input of each block's first convolution, and not that of its shortcut."""
        x = halve_by_maximum(nnx.relu(self.stem(images)), window=3)
        maps = []
        for stage in self.stages:
            for block in stage:
                x = block(x, mix)
            maps.append(x)
        return maps

    def pooled(self, images: jax.Array, mix: Mixer | None = None) -> jax.Array:
        """The last stage's spatial mean, `[batch, channels]`, in at least float32."""
        return at_least_float32(self(images, mix)[-1]).mean((1, 2))


def halve_by_maximum(x: jax.Array, *, window: int) -> jax.Array:
    """In float16, XLA would gather the whole batch on every device for a max pool's gradient."""
    wide = x.astype(jnp.float32) if x.dtype == jnp.float16 else x
    return nnx.max_pool(wide, (window, window), (2, 2), (((window - 1) // 2,) * 2,) * 2).astype(x.dtype)


def at_least_float32(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
