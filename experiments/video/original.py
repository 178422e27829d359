"""The checkpoints of mit-han-lab/temporal-shift-module.

Its first eighth of the channels comes from the frame after, and ours from the frame before. Swapping the first two
eighths of every block's input and output, in all the weights that write or read them, turns one into the other.
"""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

import jaxpar
from experiments.shared.weights import Weights
from experiments.video.model import Tsm

CROP_FRACTION = 224 / 256
_FIRST_CONVOLUTION = re.compile(r"base_model\.layer\d\.(\d+)\.conv1\.(net\.)?weight")


def is_original(weights: Weights) -> bool:
    return not weights.has_our_names and "base_model.conv1.weight" in weights.tensors


def usual_shift_every(arch: Any) -> int:
    """The original shifts only every other block of the deepest ResNets."""
    return 2 if arch in ("resnet101", "resnet152") else 1


def shift_every(weights: Weights) -> int | None:
    """Which blocks of a stage shift; None if none does."""
    blocks = {(int(found[1]), bool(found[2])) for found in map(_FIRST_CONVOLUTION.match, weights.tensors) if found}
    if not any(shifts for _, shifts in blocks):
        return None
    return 1 if all(shifts for _, shifts in blocks) else 2


def settings_in(weights: Weights) -> dict[str, Any]:
    """The original's file names say what its weights don't: TSM_kinetics_RGB_resnet50_shift8_blockres_avg_segment8."""
    name = "/".join(PurePath(weights.location).parts[-2:])
    if (share := re.search(r"_shift(\d+)_block", name)) and share[1] != "8":
        raise jaxpar.InputError(f"By its name, {weights} shifts 1/{share[1]} of its channels each way, and not 1/8.")
    segments = re.search(r"_segment(\d+)", name)
    return {"shift": shift_every(weights) is not None} | ({"frames": int(segments[1])} if segments else {})


def outputs(weights: Weights) -> int:
    return len(weights.tensors.get(f"{_head_name(weights.tensors)}.weight", ()))


def load(model: Tsm, weights: Weights, *, with_head: bool) -> None:
    tensors = {name.replace(".conv1.net.", ".conv1."): tensor for name, tensor in weights.tensors.items()}
    head = _head_name(tensors)
    layers = {"base_model": model.backbone} | ({head: model.head} if with_head else {})
    jaxpar.models.from_torch(layers, _other_direction(tensors), ignore=[f"{head}.*"], origin=weights)


def tensors_of(model: Tsm) -> dict[str, np.ndarray]:
    head = "new_fc" if model.dropout.rate else "base_model.fc"
    tensors = _other_direction(jaxpar.models.to_torch({"base_model": model.backbone, head: model.head}))
    for found in filter(None, map(_FIRST_CONVOLUTION.match, list(tensors))):
        if model.shift and int(found[1]) % model.shift_every == 0:
            tensors[found[0].replace(".conv1.", ".conv1.net.")] = tensors.pop(found[0])
    return tensors


def _head_name(tensors: Mapping[str, np.ndarray]) -> str:
    """With dropout, that takes the place of the ResNet's own head."""
    return "base_model.fc" if "base_model.fc.weight" in tensors else "new_fc"


def _other_direction(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    last = 3 if "base_model.layer1.0.conv3.weight" in tensors else 2
    writes = re.compile(rf"base_model\.(conv1|bn1|layer.*\.(conv{last}|bn{last}|downsample\.\d))\.\w+")
    reads = re.compile(r"(base_model\.(layer.*\.(conv1|downsample\.0)|fc)|new_fc)\.weight")
    swapped = {}
    for name, tensor in tensors.items():
        for axis, pattern in enumerate((writes, reads)):
            if tensor.ndim > axis and pattern.fullmatch(name):
                first, second, rest = np.split(tensor, np.array([1, 2]) * (tensor.shape[axis] // 8), axis)
                tensor = np.concatenate([second, first, rest], axis)
        swapped[name] = tensor
    return swapped
