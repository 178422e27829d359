"""ConvMixer (Trockman and Kolter, 2022) with patches of one pixel."""

import jax
from flax import nnx


class Mix(nnx.Module):
    """A convolution, the exact GELU, then batch norm."""

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs, *, kernel: int = 1, groups: int = 1) -> None:
        self.conv = nnx.Conv(inputs, outputs, (kernel, kernel), feature_group_count=groups, rngs=rngs)
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(nnx.gelu(self.conv(x), approximate=False))


class ConvMixer(nnx.Module):
    """Maps RGB images, `[batch, height, width, 3]`, to logits, `[batch, classes]`."""

    def __init__(self, classes: int, *, width: int = 256, depth: int = 8, rngs: nnx.Rngs) -> None:
        self.stem = Mix(3, width, rngs)
        self.depthwise = nnx.List([Mix(width, width, rngs, kernel=5, groups=width) for _ in range(depth)])
        self.pointwise = nnx.List([Mix(width, width, rngs) for _ in range(depth)])
        self.head = nnx.Linear(width, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.stem(images)
        for depthwise, pointwise in zip(self.depthwise, self.pointwise, strict=True):
            x = pointwise(x + depthwise(x))
        return self.head(x.mean((1, 2)))
