"""The ImageNet ResNets, v1.5 (a bottleneck strides in its 3 x 3), from stock Flax layers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxpar._errors import check_choice
from jaxpar.models._config import Classes, Origin, class_names

# The convolutions in a block, and the blocks in each stage.
ARCHITECTURES = {
    "resnet18": (2, (2, 2, 2, 2)),
    "resnet34": (2, (3, 4, 6, 3)),
    "resnet50": (3, (3, 4, 6, 3)),
    "resnet101": (3, (3, 4, 23, 3)),
    "resnet152": (3, (3, 8, 36, 3)),
}

Mixer = Callable[[jax.Array], jax.Array]

_HE = nnx.initializers.variance_scaling(2, "fan_out", "normal")


class ConvNorm(nnx.Module):
    """A square convolution with no bias, padded as in PyTorch, and its batch norm."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int, rngs: nnx.Rngs, *, init: nnx.Initializer = _HE
    ) -> None:
        self.conv = nnx.Conv(
            inputs,
            outputs,
            (kernel, kernel),
            strides=stride,
            padding=kernel // 2,  # "SAME" would pad one side only at stride 2, unlike PyTorch.
            use_bias=False,
            kernel_init=init,
            rngs=rngs,
        )
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class Block(nnx.Module):
    """Two convolutions, or three in a bottleneck, whose result is added to the block's input."""

    def __init__(
        self, inputs: int, width: int, stride: int, convolutions: int, rngs: nnx.Rngs, init: nnx.Initializer = _HE
    ) -> None:
        if convolutions == 2:
            shapes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        else:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)]
        self.channels = shapes[-1][1]
        self.layers = nnx.List([ConvNorm(*shape, rngs, init=init) for shape in shapes])
        same_shape = (inputs, stride) == (self.channels, 1)
        self.shortcut = None if same_shape else ConvNorm(inputs, self.channels, 1, stride, rngs, init=init)

    def __call__(self, x: jax.Array, mix: Mixer | None) -> jax.Array:
        y = self.layers[0](x if mix is None else mix(x))
        for layer in self.layers[1:]:
            y = layer(nnx.relu(y))
        return nnx.relu(y + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(nnx.Module):
    """Maps normalised images, `[batch, height, width, 3]`, to the feature map of each of four stages.

    Args:
        arch: "resnet18", "resnet34", "resnet50", "resnet101" or "resnet152". Or the convolutions in a block and the
            blocks in each stage, such as `(2, (1, 1, 1, 1))`.
        width: The channels of the stem; the published networks have 64.
        last_stride: 1 keeps the last stage at the resolution of the third. The weights' shapes don't change.
        stem_relu: Whether a ReLU follows the first convolution.
        init: Draws the kernels; by default He's normal.

    Attributes:
        channels: The number of channels in each stage's output.
    """

    def __init__(
        self,
        arch: str | Sequence[Any],
        *,
        width: int = 64,
        last_stride: int = 2,
        stem_relu: bool = True,
        init: nnx.Initializer = _HE,
        rngs: nnx.Rngs,
    ) -> None:
        if isinstance(arch, str):
            check_choice("arch", arch, ARCHITECTURES)
        sizes: Any = ARCHITECTURES[arch] if isinstance(arch, str) else arch
        convolutions, depths = sizes
        self.blocks = (convolutions, tuple(depths))
        self.width, self.last_stride, self.stem_relu = width, last_stride, stem_relu
        self.stem = ConvNorm(3, width, 7, 2, rngs, init=init)
        stages, channels = [], width
        for number, (depth, stride) in enumerate(zip(depths, (1, 2, 2, last_stride), strict=True)):
            blocks: list[Block] = []
            for _ in range(depth):
                blocks.append(Block(channels, width << number, 1 if blocks else stride, convolutions, rngs, init))
                channels = blocks[-1].channels
            stages.append(nnx.List(blocks))
        self.stages = nnx.List(stages)
        self.channels = tuple(stage[-1].channels for stage in stages)

    @property
    def arch(self) -> str | Sequence[Any]:
        """Its name, such as "resnet50", or its blocks if it has none."""
        return next((name for name, blocks in ARCHITECTURES.items() if blocks == self.blocks), self.blocks)

    def __call__(self, images: jax.Array, mix: Mixer | None = None, mix_every: int = 1) -> list[jax.Array]:
        """`mix` changes the input of a block's first convolution, and not that of its shortcut. It is applied to the
        first block of each stage, and to every `mix_every`-th after it."""
        x = self.stem(images)
        x = halve_by_maximum(nnx.relu(x) if self.stem_relu else x)
        maps = []
        for stage in self.stages:
            for number, block in enumerate(stage):
                x = block(x, None if number % mix_every else mix)
            maps.append(x)
        return maps

    def pooled(self, images: jax.Array, mix: Mixer | None = None, mix_every: int = 1) -> jax.Array:
        """The last stage's spatial mean, `[batch, channels]`, in at least float32."""
        x = self(images, mix, mix_every)[-1]
        return x.astype(jnp.promote_types(x.dtype, jnp.float32)).mean((1, 2))

    def torch_layers(self, layout: str = "timm") -> dict[str, Any]:
        """Its layers under the names of timm and torchvision, or of "transformers"."""
        layers: dict[str, Any] = {}

        def add(layer: ConvNorm, conv: str, norm: str, pair: str) -> None:
            names = (conv, norm) if layout == "timm" else (f"{pair}.convolution", f"{pair}.normalization")
            layers.update(zip(names, (layer.conv, layer.norm), strict=True))

        add(self.stem, "conv1", "bn1", "embedder.embedder")
        for stage, blocks in enumerate(self.stages):
            for number, block in enumerate(blocks):
                short, long = f"layer{stage + 1}.{number}", f"encoder.stages.{stage}.layers.{number}"
                for place, layer in enumerate(block.layers):
                    add(layer, f"{short}.conv{place + 1}", f"{short}.bn{place + 1}", f"{long}.layer.{place}")
                if block.shortcut is not None:
                    add(block.shortcut, f"{short}.downsample.0", f"{short}.downsample.1", f"{long}.shortcut")
        return layers


class Preprocessing(NamedTuple):
    """How an image becomes a ResNet's input.

    Its short side, or with `squash` both sides, are scaled to `size / crop_fraction`, and the central square of `size`
    is kept. From its RGB values, which run from 0 to 1, `mean` is taken, and the rest is divided by `std`.
    """

    size: int = 224
    crop_fraction: float = 0.875
    interpolation: str = "bicubic"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    squash: bool = False


class ResNetClassifier(nnx.Module):
    """Maps normalised images, `[batch, height, width, 3]`, to logits; with no `classes`, to pooled features.

    `classes` is a count or a list of names. The attribute `preprocessing` says how its images are made.
    """

    def __init__(self, backbone: ResNet, classes: Classes | None, rngs: nnx.Rngs) -> None:
        self.backbone, self.classes = backbone, class_names(classes)
        self.preprocessing, self.origin = Preprocessing(), Origin()
        self.head: Any = new_head(backbone, len(self.classes), rngs) if self.classes else None

    def __call__(self, images: jax.Array) -> jax.Array:
        is_training = not self.backbone.stages[-1][-1].layers[-1].norm.use_running_average
        self.origin.calls.add((is_training, images.shape[-3], images.shape[-2]))
        features = self.backbone.pooled(images)
        return features if self.head is None else self.head(features)

    def torch_layers(self) -> dict[str, Any]:
        """Its layers under the names of timm and torchvision."""
        return self.backbone.torch_layers() | ({} if self.head is None else {"fc": self.head})


def new_head(backbone: ResNet, classes: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(backbone.channels[-1], classes, kernel_init=nnx.initializers.normal(0.01), rngs=rngs)


def halve_by_maximum(x: jax.Array) -> jax.Array:
    """A max pool. In float16, XLA would gather the whole batch on every device for its gradient."""
    wide = x.astype(jnp.float32) if x.dtype == jnp.float16 else x
    return nnx.max_pool(wide, (3, 3), (2, 2), ((1, 1), (1, 1))).astype(x.dtype)
