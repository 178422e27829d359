"""The model under the keys of the original's `ReportGenerationModel`, in both directions."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from experiments.regions.layers import Mlp
from experiments.regions.model import POSITIVE_WEIGHTS, ReportModel
from jaxpar.models import from_torch, to_torch

BACKBONE, RPN, ROI = (f"object_detector.{part}." for part in ("backbone", "rpn.head", "roi_heads"))
GPT2 = "language_model.gpt_with_lm_head.transformer."
_CLASSIFIERS = {"selection": "binary_classifier_region_selection", "abnormality": "binary_classifier_region_abnormal"}
_IN_SEQUENCE = {"conv1": 0, "bn1": 1, "layer1": 4, "layer2": 5, "layer3": 6, "layer4": 7}
_IN_BLOCK = {"ln_1": 0, "attn": 1, "ln_2": 2, "mlp": 3}
_POOLED = f"{ROI}box_head.fc6.weight"
_OFFSETS = (f"{ROI}box_predictor.bbox_pred.weight", f"{ROI}box_predictor.bbox_pred.bias")
_MASKED_POSITIONS = 1024


def load_original(model: ReportModel, tensors: Mapping[str, np.ndarray], origin: object) -> None:
    """In place. It leaves the position table as stored, although the original never reads it."""
    unused = {alias for name in tensors for alias in _aliases(name)} | set(_constants(model))
    # torchvision before 0.13 has no Sequential around this convolution.
    ours = {
        re.sub(r"(?<=rpn\.head\.conv\.)(?=\D)", "0.0.", name): x for name, x in tensors.items() if name not in unused
    }
    ours |= {name: ours[name][4:] for name in _OFFSETS if name in ours}
    bins = model.detector.config.roi_size**2
    if _POOLED in ours and ours[_POOLED].shape[-1] % bins == 0:
        ours[_POOLED] = _swapped(ours[_POOLED], (-1, bins))
    from_torch(_layers(model), ours, origin=origin)


def original_tensors(model: ReportModel) -> dict[str, np.ndarray]:
    tensors = to_torch(_layers(model))
    for name in (f"{RPN}cls_logits.weight", f"{RPN}bbox_pred.weight"):
        tensors[name] = tensors[name][..., None, None]
    for name in _OFFSETS:  # The background's come first, and are never used.
        tensors[name] = np.concatenate([np.zeros_like(tensors[name][:4]), tensors[name]])
    tensors[_POOLED] = _swapped(tensors[_POOLED], (model.detector.config.roi_size**2, -1))
    tensors |= _constants(model)
    return tensors | {alias: tensor for name, tensor in tensors.items() for alias in _aliases(name)}


def _layers(model: ReportModel) -> dict[str, Any]:
    detector, writer = model.detector, model.writer
    layers: dict[str, Any] = {}
    for name, layer in detector.backbone.torch_layers().items():
        first, dot, rest = name.partition(".")
        layers[f"{BACKBONE}{_IN_SEQUENCE[first]}{dot}{rest}"] = layer
    for number, (keys, values) in enumerate(zip(writer.keys, writer.values, strict=True)):
        layers[f"{GPT2}h.{number}.attn"] = {"uk": keys, "uv": values}
    return layers | {
        f"{RPN}conv.0.0": detector.proposer.conv,
        f"{RPN}cls_logits": detector.proposer.objectness,
        f"{RPN}bbox_pred": detector.proposer.offsets,
        f"{ROI}box_head": dict(zip(("fc6", "fc7"), detector.head.layers, strict=True)),
        f"{ROI}box_predictor": {"cls_score": detector.classes, "bbox_pred": detector.offsets},
        f"{ROI}dim_reduction": detector.feature,
        **{f"{theirs}.classifier": _sequence(model.classifiers[ours]) for ours, theirs in _CLASSIFIERS.items()},
        "language_model.gpt_with_lm_head": writer.gpt2,
        "language_model.feature_space_transformation_nn": _sequence(writer.adapter),
    }


def _sequence(mlp: Mlp) -> dict[str, Any]:
    return {str(2 * number): layer for number, layer in enumerate(mlp.layers)}  # The ReLUs have the odd numbers.


def _constants(model: ReportModel) -> dict[str, np.ndarray]:
    constants: dict[str, np.ndarray] = {
        f"{theirs}.loss_fn.pos_weight": np.array([POSITIVE_WEIGHTS[ours]], np.float32)
        for ours, theirs in _CLASSIFIERS.items()
    }
    mask = np.tri(_MASKED_POSITIONS, dtype=np.uint8)[None, None]
    for number in range(len(model.writer.keys)):
        constants[f"{GPT2}h.{number}.attn.causal_mask"] = mask
        constants[f"{GPT2}h.{number}.attn.mask_out_value"] = np.array(-1e4, np.float32)
    return constants


def _aliases(name: str) -> list[str]:
    """The original keeps GPT-2's parts under several attributes, so its state dict has each tensor three times."""
    if not name.startswith(GPT2):
        return []
    inner = name.removeprefix(GPT2)
    short = re.sub(r"^h\.(\d+)\.(\w+)", lambda at: f"gpt2_blocks.{at[1]}.{_IN_BLOCK.get(at[2])}", inner)
    heads = ["lm_head.weight", "gpt_with_lm_head.lm_head.weight"] if inner == "wte.weight" else []
    return [f"language_model.{alias}" for alias in (f"gpt.{inner}", short.replace("ln_f", "final_layernorm"), *heads)]


def _swapped(weight: np.ndarray, inputs: tuple[int, int]) -> np.ndarray:
    """The original flattens a pooled proposal channel by channel, and this model bin by bin."""
    return weight.reshape(len(weight), *inputs).swapaxes(1, 2).reshape(weight.shape)
