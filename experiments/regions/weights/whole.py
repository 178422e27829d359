"""Tells a whole model in `--weights` from a bare GPT-2, and finds what the model was built from."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import jaxpar
from experiments.regions.data.records import CHEST_REGIONS
from experiments.regions.language.vocabulary import Vocabulary
from experiments.regions.settings import RegionsSettings
from experiments.regions.weights.layout import BACKBONE, GPT2, ROI
from experiments.shared.weights import Weights
from jaxpar.models import Gpt2Config, load_tokenizer

PUBLISHED_DECODER = "healx/gpt-2-pubmed-medium"
_HEAD_WIDTH = 64  # Of every published GPT-2. The tensors don't show it.
# By whether the blocks are bottlenecks, and their number.
_RESNETS = {(False, 8): "resnet18", (False, 16): "resnet34", (True, 33): "resnet101", (True, 50): "resnet152"}


def is_original(weights: Weights) -> bool:
    """Whether it is a checkpoint of the original's, with no description from an export."""
    path = Path(weights.location).expanduser()
    if weights.description or weights.has_our_names or not path.exists() or (path / "config.json").exists():
        return False
    if any(name.startswith("roi_heads.") for name in weights.tensors):
        raise jaxpar.InputError(f"{weights} holds only a detector. Give a checkpoint of RGRG's full model.")
    return any(name.startswith("object_detector.") for name in weights.tensors)


def original_settings(weights: Weights) -> dict[str, Any]:
    """The sizes that its tensors show. The image's size and the anchors are the defaults."""
    width, channels, *_ = _shape(weights, f"{BACKBONE}0.weight", 4)
    feature_width, pooled = _shape(weights, f"{ROI}dim_reduction.weight", 2)
    decoder_width = _shape(weights, f"{GPT2}wte.weight", 2)[1]

    def count(pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern, name)) for name in weights.tensors)

    blocks = f"{BACKBONE}4.0.conv3.weight" in weights.tensors, count(rf"{BACKBONE}\d\.\d+\.conv1\.weight")
    return {
        "as_original": True,
        "arch": _RESNETS.get(blocks, "resnet50"),
        "width": width,
        "channels": channels,
        "feature_width": feature_width,
        "roi_size": max(round((_shape(weights, f"{ROI}box_head.fc6.weight", 2)[1] / pooled) ** 0.5), 1),
        "decoder": (count(rf"{GPT2}h\.\d+\.ln_1\.weight"), decoder_width, max(decoder_width // _HEAD_WIDTH, 1)),
    }


def facts_of_whole(weights: Weights, settings: RegionsSettings) -> dict[str, Any] | None:
    """Those of the run behind it, or those that a run of the original's model would have. None for a GPT-2."""
    if weights.experiment == "regions":
        return weights.facts
    if weights.experiment:
        raise jaxpar.InputError(
            f"{weights} is from the {weights.experiment} experiment. Its export can be given as --weights if it is a "
            "GPT-2, or as --backbone-weights if it is a ResNet."
        )
    if not is_original(weights):
        return None
    regions = _shape(weights, f"{ROI}box_predictor.cls_score.weight", 2)[0] - 1
    tokens, positions = (_shape(weights, f"{GPT2}{table}.weight", 2)[0] for table in ("wte", "wpe"))
    feed_forward = _shape(weights, f"{GPT2}h.0.mlp.c_fc.weight", 2)[1]
    return {
        "regions": list(CHEST_REGIONS)
        if regions == len(CHEST_REGIONS)
        else [f"region {n + 1}" for n in range(regions)],
        "synthetic": False,
        "arch": settings.arch,
        "width": settings.width,
        "decoder": dataclasses.asdict(Gpt2Config(tokens, tokens - 1, positions, *settings.decoder, feed_forward)),
        "merges": None,
    }


def tokenizer_in_export(weights: Weights | None) -> str | None:
    """An exported folder has its tokenizer with it, wherever the run found it."""
    if (
        weights
        and (Path(weights.location).expanduser() / "tokenizer.json").is_file()
        and weights.experiment == "regions"
    ):
        return weights.location
    return None


def pretrained_vocabulary(source: str, decoder: Gpt2Config, as_original: bool) -> Vocabulary:
    advice = f"Give the decoder's own with --tokenizer; for RGRG's checkpoints, --tokenizer {PUBLISHED_DECODER}."
    try:
        vocabulary = Vocabulary(load_tokenizer(source), decoder.end_token, tidies=as_original)
    except jaxpar.InputError as error:
        raise jaxpar.InputError(f"{error} {advice}") from None
    if max(len(vocabulary), decoder.end_token + 1) > decoder.vocabulary or decoder.end_token not in vocabulary:
        raise jaxpar.InputError(
            f"The tokenizer or end token of {source} doesn't fit the decoder's {decoder.vocabulary} tokens. {advice}"
        )
    return vocabulary


def _shape(weights: Weights, name: str, rank: int) -> tuple[int, ...]:
    shape = weights.tensors[name].shape if name in weights.tensors else ()
    if len(shape) != rank or not all(shape):
        fault = f"its {name} has the shape {list(shape)}" if name in weights.tensors else f"it lacks {name}"
        raise jaxpar.InputError(f"{weights} is not RGRG's full model: {fault}.")
    return tuple(shape)
