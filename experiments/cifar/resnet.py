"""The CIFAR ResNet of He et al. (2016), from stock Flax layers alone. Where shapes change, the shortcut is a 1 x 1."""

import functools

import jax
from flax import nnx

import jaxpar

ConvNorm = functools.partial(jaxpar.models.ConvNorm, init=nnx.initializers.he_normal())


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.first = ConvNorm(inputs, outputs, 3, stride, rngs)
        self.second = ConvNorm(outputs, outputs, 3, 1, rngs)
        self.shortcut = ConvNorm(inputs, outputs, 1, stride, rngs) if (inputs, stride) != (outputs, 1) else None

    def __call__(self, x: jax.Array) -> jax.Array:
        shortcut = x if self.shortcut is None else self.shortcut(x)
        return nnx.relu(shortcut + self.second(nnx.relu(self.first(x))))


class ResNet(nnx.Module):
    """Three stages of `width`, `2 * width` and `4 * width` channels; `depth` is 6n + 2 for n blocks in each.

    Maps RGB images, `[batch, height, width, 3]`, to logits, `[batch, classes]`.
    """

    def __init__(self, classes: int, *, width: int = 16, depth: int = 20, rngs: nnx.Rngs) -> None:
        self.stem = ConvNorm(3, width, 3, 1, rngs)
        self.blocks = nnx.List[Block]()
        channels = width
        for stage in range(3):
            for block in range((depth - 2) // 6):
                self.blocks.append(Block(channels, width << stage, 2 if stage and not block else 1, rngs))
                channels = width << stage
        self.head = nnx.Linear(channels, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.stem(images))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((1, 2)))
