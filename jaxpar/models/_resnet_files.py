"""ResNets in PyTorch's two layouts: that of timm and torchvision, and that of transformers."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx

from jaxpar._errors import InputError, shorten
from jaxpar.models._heads import Classes, class_names, keeps_head, labels_for_config
from jaxpar.models._resnet import ARCHITECTURES, Preprocessing, ResNet, ResNetClassifier, new_head
from jaxpar.models._source import Config, Origin, Source
from jaxpar.models._state_dicts import from_torch, to_torch

_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}  # Pillow's numbers.
_STEM = "embedder.embedder.convolution.weight"
_CONVNEXT_CROPS_BELOW = 384


def load_resnet(
    source: Source | None, tensors: Mapping[str, np.ndarray], classes: Classes | None, rngs: nnx.Rngs, origin: object
) -> ResNetClassifier:
    tensors = {name.removeprefix("resnet."): tensor for name, tensor in tensors.items()}
    layout = "transformers" if _STEM in tensors else "timm"
    stem = tensors.get(_STEM, tensors.get("conv1.weight"))
    if stem is None or stem.ndim != 4:
        raise InputError(
            f"{origin} is not a ResNet in the key layout of timm, torchvision or transformers, and other models need "
            f"their config.json. Its tensors are {shorten(tensors, 3)}."
        )
    stored = source.config() if source else Config({}, "")
    _require_plain(stored, origin)
    head = "classifier.1" if layout == "transformers" else "fc"
    own = stored.class_names(len(tensors.get(f"{head}.weight", ())))
    keeps = keeps_head(own, classes)
    arch, names = _architecture(tensors), (own if keeps else class_names(classes)) or None
    model = nnx.eval_shape(
        lambda: ResNetClassifier(ResNet(arch, width=len(stem), rngs=nnx.Rngs(0)), names, nnx.Rngs(0))
    )
    layers = model.backbone.torch_layers(layout) | ({head: model.head} if keeps and own else {})
    from_torch(layers, tensors, ignore=[] if keeps else [f"{head}.*"], origin=origin)
    if not keeps:
        model.head = new_head(model.backbone, len(model.classes), rngs)
    model.origin = Origin(layout=layout)
    if source and stored.values:
        model.preprocessing = _preprocessing(source, stored)
    return model


def resnet_files(model: ResNetClassifier, layout: str | None) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The tensors, and the JSON files by name."""
    backbone = model.backbone
    if backbone.last_stride != 2 or not backbone.stem_relu or len(backbone.stages) != 4:
        raise InputError("timm and transformers have no such ResNet. jaxpar.models.to_torch gives its tensors.")
    fits_timm = backbone.width == 64
    if (layout or model.origin.layout or "timm") == "timm" and fits_timm:
        return to_torch(model), {"config.json": _timm_config(model)}
    if layout == "timm":
        raise InputError(f"timm's ResNets have a width of 64, not {backbone.width}. Use the layout of transformers.")
    layers = backbone.torch_layers("transformers")
    tensors = to_torch({"resnet": layers, "classifier.1": model.head} if model.head else layers)
    return tensors, {"config.json": _transformers_config(model), "preprocessor_config.json": _processor(model)}


def _architecture(tensors: Mapping[str, np.ndarray]) -> tuple[int, tuple[int, ...]]:
    names = [re.sub(r"^encoder\.stages\.(\d)\.layers", lambda at: f"layer{int(at[1]) + 1}", name) for name in tensors]
    blocks = {found.groups() for name in names if (found := re.match(r"layer(\d)\.(\d+)\.", name))}
    depths = tuple(max(1, sum(int(stage) == number for stage, _ in blocks)) for number in (1, 2, 3, 4))
    return 3 if any(name.startswith(("layer1.0.conv3.", "layer1.0.layer.2.")) for name in names) else 2, depths


def _require_plain(stored: Config, origin: object) -> None:
    """These are the variants whose tensors would all fit, and give wrong results."""
    if stored.get("downsample_in_bottleneck", False):
        raise InputError(f"{origin} strides in its 1 x 1 convolutions (v1). Give v1.5 weights.")
    differs = stored.get("downsample_in_first_stage", False) or stored.get("hidden_act", "relu") != "relu"
    if differs or re.match(r"resnet(blur|aa)", stored.get("architecture", "")):
        raise InputError(f"By {stored.place}, it has other strides or activations. Give a plain ResNet.")


def _preprocessing(source: Source, stored: Config) -> Preprocessing:
    usual = Preprocessing()
    if "pretrained_cfg" in stored.values:
        config, keys = Config(stored.get("pretrained_cfg", {}), stored.place), ("mean", "std")
        size, interpolation = config.get("input_size", [usual.size])[-1], config.get("interpolation", "bicubic")
    else:
        config, keys = source.config("preprocessor_config.json"), ("image_mean", "image_std")
        size = config.values.get("crop_size") or config.values.get("size") or usual.size
        size = max(filter(None, size.values())) if isinstance(size, dict) else size
        interpolation = next((name for name, n in _FILTERS.items() if n == config.get("resample", 3)), "bicubic")
    mean, std = (tuple(config.get(key, list(values))) for key, values in zip(keys, usual[3:], strict=True))
    return Preprocessing(size, config.get("crop_pct", usual.crop_fraction), interpolation, mean, std)


def _timm_config(model: ResNetClassifier) -> dict[str, Any]:
    (convolutions, depths), view = model.backbone.blocks, model.preprocessing
    named = isinstance(model.backbone.arch, str)
    plainest = next(name for name, blocks in ARCHITECTURES.items() if blocks[0] == convolutions)
    return {
        "architecture": model.backbone.arch if named else plainest,
        **({} if named else {"model_args": {"layers": depths}}),
        "num_classes": len(model.classes),
        "num_features": model.backbone.channels[-1],
        "label_names": model.classes,
        "pretrained_cfg": {
            "input_size": [3, view.size, view.size],
            "interpolation": view.interpolation,
            "crop_pct": view.crop_fraction,
            "crop_mode": "center",
            "mean": view.mean,
            "std": view.std,
            "num_classes": len(model.classes),
            "first_conv": "conv1",
            "classifier": "fc",
        },
    }


def _transformers_config(model: ResNetClassifier) -> dict[str, Any]:
    convolutions, depths = model.backbone.blocks
    return {
        "model_type": "resnet",
        "architectures": ["ResNetForImageClassification" if model.head else "ResNetModel"],
        "layer_type": "basic" if convolutions == 2 else "bottleneck",
        "depths": depths,
        "embedding_size": model.backbone.width,
        "hidden_sizes": model.backbone.channels,
        **labels_for_config(model.classes),
    }


def _processor(model: ResNetClassifier) -> dict[str, Any]:
    view = model.preprocessing
    sizes: dict[str, Any] = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": view.size}}
    if view.size >= _CONVNEXT_CROPS_BELOW:
        sizes = {"image_processor_type": "BitImageProcessor", "crop_size": {"height": view.size, "width": view.size}}
        sizes["size"] = {"shortest_edge": int(view.size / view.crop_fraction)}
    resample = _FILTERS.get(view.interpolation, 3)
    return sizes | {
        "crop_pct": view.crop_fraction,
        "resample": resample,
        "image_mean": view.mean,
        "image_std": view.std,
    }
