"""ConvMixer (Trockman and Kolter, 2022) with patches of one pixel."""

import jax
from flax import nnx

from experiments.cifar.depthwise import depthwise_conv


class Mix(nnx.Module):
    """A convolution, the exact GELU, then batch norm."""

    def __init__(self, conv: nnx.Conv, rngs: nnx.Rngs) -> None:
        self.conv = conv
        self.norm = nnx.BatchNorm(conv.out_features, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(nnx.gelu(self.conv(x), approximate=False))


class ConvMixer(nnx.Module):
    """Maps RGB images, `[batch, height, width, 3]`, to logits, `[batch, classes]`."""

    def __init__(self, classes: int, *, width: int = 256, depth: int = 8, rngs: nnx.Rngs) -> None:
        def depthwise() -> nnx.Conv:
            return nnx.Conv(
                width, width, (5, 5), feature_group_count=width, conv_general_dilated=depthwise_conv, rngs=rngs
            )

        self.stem = Mix(nnx.Conv(3, width, (1, 1), rngs=rngs), rngs)
        self.depthwise = nnx.List([Mix(depthwise(), rngs) for _ in range(depth)])
        self.pointwise = nnx.List([Mix(nnx.Conv(width, width, (1, 1), rngs=rngs), rngs) for _ in range(depth)])
        self.head = nnx.Linear(width, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.stem(images)
        for depthwise, pointwise in zip(self.depthwise, self.pointwise, strict=True):
            x = pointwise(x + depthwise(x))
        return self.head(x.mean((1, 2)))
