"""ResNets in PyTorch's two layouts: that of timm and torchvision, and that of transformers."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx

from jaxpar._errors import InputError, shorten
from jaxpar.models._config import HARMLESS, Classes, Config, Origin, class_names, keeps_head, labels_for_config, matches
from jaxpar.models._files import Source
from jaxpar.models._resnet import ARCHITECTURES, Preprocessing, ResNet, ResNetClassifier, new_head
from jaxpar.models._state_dicts import from_torch

_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # In the order of Pillow's numbers.
_STEM = "embedder.embedder.convolution.weight"
_CONVNEXT_CROPS_BELOW = 384
_CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
# Each image processor of transformers that ResNets come with, with its own defaults.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ConvNext": {"size": 384},
    "Bit": {"size": 224, "crop_size": 224, "do_center_crop": True, **_CLIP},
    "ViT": {"size": 224, "resample": 2},
}
_HARMLESS = "out_features out_indices stage_names num_classes num_features label_* do_pooling"
_OF_A_SIZE = "test_* pool_size min_input_size"
_HARMLESS_IN_TIMM = """
    url file hf_hub_* source architecture tag custom_load fixed_input_size num_classes label_names label_descriptions
    first_conv classifier license description origin_url paper_* notes
"""


def load_resnet(
    source: Source | None, stored: Config, tensors: Mapping[str, np.ndarray], classes: Classes | None, rngs: nnx.Rngs
) -> ResNetClassifier:
    """The tensors tell the model's sizes, and its config, if it has one, must agree."""
    tensors = {name.removeprefix("resnet."): tensor for name, tensor in tensors.items()}
    layout, origin = "transformers" if _STEM in tensors else "timm", source or "the state dict"
    stem = tensors.get(_STEM, tensors.get("conv1.weight"))
    if stem is None or stem.ndim != 4:
        raise InputError(
            f"{origin} is not a ResNet in the key layout of timm, torchvision or transformers, and other models need "
            f"their config.json. Its tensors are {shorten(tensors, 3)}."
        )
    head, norm = ("classifier.1", "embedder.embedder.normalization") if layout == "transformers" else ("fc", "bn1")
    own = stored.class_names(len(tensors.get(f"{head}.weight", ())))
    keeps = keeps_head(own, classes)
    arch, names = _architecture(tensors), (own if keeps else class_names(classes)) or None
    model = nnx.eval_shape(
        lambda: ResNetClassifier(ResNet(arch, width=len(stem), rngs=nnx.Rngs(0)), names, nnx.Rngs(0))
    )
    _require_plain(stored, model.backbone)
    layers = model.backbone.torch_layers(layout) | ({head: model.head} if keeps and own else {})
    from_torch(layers, tensors, ignore=[] if keeps else [f"{head}.*"], origin=origin)
    if not keeps:
        model.head = new_head(model.backbone, len(model.classes), rngs)
    if source and stored.values:
        model.preprocessing = _preprocessing(source, stored)
    if {"model_type", "architecture"} & set(stored.values):  # Any other config.json beside a file isn't the model's.
        stored.refuse_rest(HARMLESS, _HARMLESS, _HARMLESS_IN_TIMM, _OF_A_SIZE)
    mark = _mark(tensors[f"{norm}.running_mean"], tensors[f"{head}.bias"] if keeps and own else 0)
    model.origin = Origin(layout=layout, size=model.preprocessing.size, mark=mark)
    return model


def resnet_files(model: ResNetClassifier, layout: str | None, size: int | None) -> tuple[Any, dict[str, Any]]:
    """The layers as `to_torch` takes them, and the JSON files by name."""
    backbone, stored = model.backbone, json.loads(model.origin.config)
    if backbone.last_stride != 2 or not backbone.stem_relu or len(backbone.stages) != 4:
        raise InputError("timm and transformers have no such ResNet. jaxpar.models.to_torch gives its tensors.")
    view = model.preprocessing._replace(size=int(size or _trained_size(model)))
    if (layout or model.origin.layout or "timm") == "timm" and backbone.width == 64:
        return model, {"config.json": _timm_config(model, view, stored if "architecture" in stored else {})}
    if layout == "timm":
        raise InputError(f"timm's ResNets have a width of 64, not {backbone.width}. Use the layout of transformers.")
    config = (stored if stored.get("model_type") == "resnet" else {}) | _sizes(backbone) | {"model_type": "resnet"}
    config["architectures"] = ["ResNetForImageClassification" if model.head else "ResNetModel"]
    files = {"config.json": config | labels_for_config(model.classes), "preprocessor_config.json": _processor(view)}
    layers = backbone.torch_layers("transformers")
    return {"resnet": layers, "classifier.1": model.head} if model.head else layers, files


def _mark(stem_mean: Any, head_bias: Any) -> float:
    """Training changes at least one of these two, and both are zero in a new model."""
    return sum(float(np.abs(np.asarray(values, np.float64)).sum()) for values in (stem_mean, head_bias))


def _trained_size(model: ResNetClassifier) -> int:
    """The size in its preprocessing, if the user has set that or hasn't trained it. Else the size that it has seen."""
    origin, size = model.origin, model.preprocessing.size
    mark = _mark(model.backbone.stem.norm.mean[...], model.head.bias[...] if model.head else 0)
    rounding = 2**-8 if model.backbone.stem.conv.kernel.dtype.itemsize == 2 and not origin.calls else 2**-23
    if size != origin.size or np.isclose(mark, origin.mark, rounding, 0):
        return size
    sides = {side for call in origin.calls if call[0] == max(origin.calls)[0] for side in call[1:]}
    if len(sides) != 1:
        seen = f"it has seen sides of {shorten(sorted(sides))} pixels" if sides else "it hasn't been called here"
        raise InputError(f"The size of the model's images isn't known, since {seen}. Pass image_size to save.")
    return sides.pop()


def _architecture(tensors: Mapping[str, np.ndarray]) -> tuple[int, tuple[int, ...]]:
    names = [re.sub(r"^encoder\.stages\.(\d)\.layers", lambda at: f"layer{int(at[1]) + 1}", name) for name in tensors]
    blocks = {found.groups() for name in names if (found := re.match(r"layer(\d)\.(\d+)\.", name))}
    depths = tuple(max(1, sum(int(stage) == number for stage, _ in blocks)) for number in (1, 2, 3, 4))
    return 3 if any(name.startswith(("layer1.0.conv3.", "layer1.0.layer.2.")) for name in names) else 2, depths


def _sizes(backbone: ResNet) -> dict[str, Any]:
    """Its sizes under the keys of transformers' config."""
    convolutions, depths = backbone.blocks
    sizes = {"depths": list(depths), "embedding_size": backbone.width, "hidden_sizes": list(backbone.channels)}
    return sizes | {"layer_type": "basic" if convolutions == 2 else "bottleneck", "num_channels": 3}


def _require_plain(stored: Config, backbone: ResNet) -> None:
    """Refuses the variants whose tensors would all fit and give other results, and sizes that aren't the tensors'."""
    stored.require("That strides in the 1 x 1 convolutions (v1). Give v1.5 weights.", downsample_in_bottleneck=False)
    stored.require(downsample_in_first_stage=False, hidden_act="relu", global_pool="avg", is_encoder_decoder=False)
    arguments = stored.part("model_args")
    stored.require("Its tensors have that size.", **_sizes(backbone))
    name = re.sub(r"^(tv|gluon|ssl|swsl)_|(_v1b)?(\..*)?$", "", stored.get("architecture", "resnet0"))
    named = ARCHITECTURES.get(name, backbone.blocks)
    blocks = named[0], tuple(arguments.get("layers", list(named[1])))
    if not re.fullmatch(r"resnet\d+", name) or blocks != backbone.blocks:
        raise InputError(f"By {stored.place}, it is a {name}, but its tensors are read as a plain {backbone.arch}.")
    arguments.refuse_rest("drop_rate zero_init_last num_classes")


def _preprocessing(source: Source, stored: Config) -> Preprocessing:
    usual = Preprocessing()
    if not {"pretrained_cfg", "architecture"} & set(stored.values):
        processor = source.config("preprocessor_config.json")
        return _read_processor(processor) if processor.values else usual
    config = stored.part("pretrained_cfg") if "pretrained_cfg" in stored.values else stored  # As in timm before 0.8.
    size, squash = config.get("input_size", [usual.size])[-1], config.values.get("crop_mode") == "squash"
    config.require(input_size=[3, size, size], crop_mode="squash" if squash else "center")
    mean, std = tuple(config.get("mean", list(usual.mean))), tuple(config.get("std", list(usual.std)))
    view = Preprocessing(size, config.get("crop_pct", 0.875), config.get("interpolation", "bicubic"), mean, std, squash)
    if config is not stored:
        config.refuse_rest(_HARMLESS_IN_TIMM, _OF_A_SIZE)
    return view


def _read_processor(given: Config) -> Preprocessing:
    """What one of transformers' image processors does."""
    name = given.get("image_processor_type feature_extractor_type", "ConvNext")
    kind = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", name)
    if kind not in _PROCESSORS:
        raise InputError(f"By {given.place}, it is a {name}. jaxpar reads those of {', '.join(_PROCESSORS)}.")
    config = Config(_PROCESSORS[kind] | dict(given.values), given.place)
    config.require(do_resize=True, do_pad=False, default_to_square=kind == "ViT")

    def side(key: str) -> tuple[int, bool]:
        """A length, and whether both sides get it."""
        value = config.values.get(key)
        match {name: length for name, length in value.items() if length} if isinstance(value, dict) else value:
            case int(length):
                return length, kind == "ViT"
            case {"shortest_edge": int(length), **rest} if not rest:
                return length, False
            case {"height": int(length), "width": width, **rest} if width == length and kind != "ConvNext":
                return length, True
        raise InputError(f"{key} is {value!r} in {config.place}, but must be the side of a square.")

    (scaled, squash), fraction, crops = side("size"), config.get("crop_pct", 0.875), config.get("do_center_crop", False)
    if kind == "ConvNext":  # Its size is that of the result, and it crops only a small one.
        size, squash = scaled, scaled >= _CONVNEXT_CROPS_BELOW
        fraction, is_square = 1.0 if squash else fraction, not crops
    else:
        size, is_square = side("crop_size")[0] if crops else scaled, crops or squash
        fraction = next(each for each in (fraction, size / scaled, size / (scaled + 0.5)) if int(size / each) == scaled)
    if fraction > 1 or not is_square:
        raise InputError(f"By {config.place}, images aren't scaled and cropped to one square, as jaxpar's are.")
    scale = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
    mean, std = (config.values.get(key, 0.5) for key in ("image_mean", "image_std"))
    pair = (mean, std) if config.get("do_normalize", True) else (0, 1)
    mean, std = (tuple((np.broadcast_to(values, 3) / scale).tolist()) for values in pair)
    view = Preprocessing(size, fraction, _FILTERS[config.get("resample", 3) % len(_FILTERS)], mean, std, squash)
    config.refuse_rest(
        "*_type *_class size crop_size image_mean image_std rescale_factor do_convert_rgb *data_format device"
    )
    return view


def _processor(view: Preprocessing) -> dict[str, Any]:
    """The inverse of `_read_processor`."""
    config: dict[str, Any] = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": view.size}}
    if view.squash or view.size >= _CONVNEXT_CROPS_BELOW:
        sides = ("height", "width") if view.squash else ("shortest_edge",)
        config = {"image_processor_type": "BitImageProcessor", "crop_size": {"height": view.size, "width": view.size}}
        config["size"] = dict.fromkeys(sides, int(view.size / view.crop_fraction))
    resample = _FILTERS.index(view.interpolation) if view.interpolation in _FILTERS else 3
    return config | {
        "crop_pct": view.crop_fraction,
        "resample": resample,
        "image_mean": view.mean,
        "image_std": view.std,
    }


def _timm_config(model: ResNetClassifier, view: Preprocessing, stored: dict[str, Any]) -> dict[str, Any]:
    (convolutions, depths), arch = model.backbone.blocks, model.backbone.arch
    plainest = next(name for name, blocks in ARCHITECTURES.items() if blocks[0] == convolutions)
    stale = "url file hf_hub_* label_* " + ("" if view.size == model.origin.size else _OF_A_SIZE)
    notes = {key: value for key, value in stored.get("pretrained_cfg", {}).items() if not matches(key, stale)}
    own = {"input_size": [3, view.size, view.size], "interpolation": view.interpolation, "crop_pct": view.crop_fraction}
    own |= {"crop_mode": "squash" if view.squash else "center", "mean": view.mean, "std": view.std}
    own |= {"num_classes": len(model.classes), "first_conv": "conv1", "classifier": "fc"}
    return (stored if "pretrained_cfg" in stored else {}) | {
        "architecture": arch if isinstance(arch, str) else plainest,
        **({} if isinstance(arch, str) else {"model_args": {"layers": depths}}),
        "num_classes": len(model.classes),
        "num_features": model.backbone.channels[-1],
        "label_names": model.classes,
        "pretrained_cfg": notes | own,
    }
