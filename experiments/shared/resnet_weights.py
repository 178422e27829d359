"""Pretrained ResNets in PyTorch's two key layouts: that of timm and torchvision, and that of Hugging Face."""

import logging
import re
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxpar
from experiments.shared.hub import model_config, read_tensors
from experiments.shared.resnet import ARCHITECTURES, ConvNorm, ResNet

log = logging.getLogger("jaxpar.experiments")

# From Hugging Face's keys to timm's.
_RENAMES = (
    (r"^(module\.|resnet\.)+", lambda _: ""),
    (r"^embedder\.embedder\.convolution", lambda _: "conv1"),
    (r"^embedder\.embedder\.normalization", lambda _: "bn1"),
    (r"^encoder\.stages\.(\d+)\.layers", lambda found: f"layer{int(found[1]) + 1}"),
    (r"\.layer\.(\d+)\.convolution", lambda found: f".conv{int(found[1]) + 1}"),
    (r"\.layer\.(\d+)\.normalization", lambda found: f".bn{int(found[1]) + 1}"),
    (r"\.shortcut\.convolution", lambda _: ".downsample.0"),
    (r"\.shortcut\.normalization", lambda _: ".downsample.1"),
    (r"^classifier\.1", lambda _: "fc"),
)


class ResNetWeights:
    """The tensors of a safetensors file or a hub model, and the network that they were made for."""

    def __init__(self, location: str) -> None:
        self.location = location
        stored = read_tensors(location)
        self._stored_names = {_timm_key(name): name for name in stored if not name.endswith("num_batches_tracked")}
        self._tensors = {key: stored[name] for key, name in self._stored_names.items()}
        if np.ndim(self._tensors.get("conv1.weight", 0)) != 4:
            raise jaxpar.InputError(
                f"{location} is not a ResNet in the key layout of timm, torchvision or Hugging Face. "
                f"Its tensors are {_some(list(stored)) or 'none'}."
            )
        # The one variant whose tensors would all fit, and give wrong results.
        if "conv1.weight" not in stored and model_config(location).get("downsample_in_bottleneck"):
            raise jaxpar.InputError(f"{location} strides in its 1 x 1 convolutions (v1). Give v1.5 weights.")

    @property
    def width(self) -> int:
        return len(self._tensors["conv1.weight"])

    @property
    def arch(self) -> str:
        """The nearest architecture; `fill` reports any difference from it."""
        convolutions = 3 if "layer1.0.conv3.weight" in self._tensors else 2
        blocks = len({key.rsplit(".", 2)[0] for key in self._tensors if re.match(r"layer\d\.\d+\.conv", key)})
        alike = {name: sum(depths) for name, (count, depths) in ARCHITECTURES.items() if count == convolutions}
        return min(alike, key=lambda name: abs(alike[name] - blocks))

    @property
    def classes(self) -> int:
        """The outputs of the stored head; 0 if there is none."""
        return len(self._tensors.get("fc.weight", ()))

    def fill(self, backbone: ResNet, head: nnx.Linear | None = None) -> None:
        """Loads the weights in place. Missing, surplus and misshapen tensors are an error; an unused head is not."""
        targets = dict(_variables(backbone))
        if head is not None:
            targets |= {"fc.weight": head.kernel, "fc.bias": head.bias}  # type: ignore[dict-item]
        values = {key: _flax_layout(x) for key, x in self._tensors.items() if head or not key.startswith("fc.")}
        faults = {
            "missing": [key for key in targets if key not in values],
            "unexpected": [self._stored_names[key] for key in values if key not in targets],
            "of another shape": [
                f"{self._stored_names[key]} {list(self._tensors[key].shape)}"
                for key in targets
                if key in values and values[key].shape != targets[key].shape
            ],
        }
        if any(faults.values()):
            listed = "; ".join(f"{len(keys)} {fault} ({_some(keys)})" for fault, keys in faults.items() if keys)
            raise jaxpar.InputError(
                f"The tensors of {self.location} don't fit the model: {listed}. "
                f"They are nearest to --arch {self.arch} --width {self.width}."
            )
        for key, variable in targets.items():
            variable.set_value(jnp.asarray(values[key]))
        unused = [self._stored_names[key] for key in self._tensors if key not in targets]
        log.info(
            "Loaded %d tensors from %s.%s", len(targets), self.location, f" Unused: {_some(unused)}." * bool(unused)
        )


def _timm_key(key: str) -> str:
    for pattern, replacement in _RENAMES:
        key = re.sub(pattern, replacement, key)
    return key


def _variables(backbone: ResNet) -> Iterator[tuple[str, nnx.Variable]]:
    yield from _conv_norm(backbone.stem, "conv1", "bn1")
    for stage, blocks in enumerate(backbone.stages, 1):
        for number, block in enumerate(blocks):
            prefix = f"layer{stage}.{number}"
            for place, layer in enumerate(block.layers, 1):
                yield from _conv_norm(layer, f"{prefix}.conv{place}", f"{prefix}.bn{place}")
            if block.shortcut is not None:
                yield from _conv_norm(block.shortcut, f"{prefix}.downsample.0", f"{prefix}.downsample.1")


def _conv_norm(layer: ConvNorm, conv: str, norm: str) -> Iterator[tuple[str, nnx.Variable]]:
    yield f"{conv}.weight", layer.conv.kernel
    for theirs, ours in (("weight", "scale"), ("bias", "bias"), ("running_mean", "mean"), ("running_var", "var")):
        yield f"{norm}.{theirs}", getattr(layer.norm, ours)


def _flax_layout(tensor: np.ndarray) -> np.ndarray:
    return tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
