"""Scores of the boxes and of both classifiers. Counts are added over the data set first, and divided once."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from experiments.regions.detector.boxes import area, intersection

_CLASSIFIERS = ("selection", "selection/normal", "selection/abnormal", "abnormality")


def counts(found: Mapping[str, Any], truth: Mapping[str, Any]) -> dict[str, Any]:
    """What each image adds, `[images, ...]`, from JAX or NumPy arrays of shape `[images, regions, ...]`.

    A region with no true box adds nothing to IoU. One that wasn't detected adds its true box to the union.
    """
    detected, present, abnormal = found["detected"], truth["present"], truth["abnormal"]
    shared = intersection(found["boxes"], truth["boxes"]) * (detected & present)
    decisions = (
        (found["selected"], truth["has_sentence"]),
        (found["selected"] & ~abnormal, truth["has_sentence"] & ~abnormal),
        (found["selected"] & abnormal, truth["has_sentence"] & abnormal),
        (found["abnormal"], abnormal & detected),
    )
    return {
        "intersection": shared,
        "union": (area(found["boxes"]) * detected + area(truth["boxes"])) * present - shared,
        **{
            name: {"right": (said & true).sum(1), "said": said.sum(1), "true": true.sum(1)}
            for name, (said, true) in zip(_CLASSIFIERS, decisions, strict=True)
        },
    }


def scores(sums: Mapping[str, Any], names: Sequence[str] = ()) -> dict[str, float]:
    """From `counts` added over the images. With the regions' `names`, it gives each region's IoU too."""
    shared, union = sums["intersection"], sums["union"]
    each = [_ratio(*pair, math.nan) for pair in zip(shared, union, strict=True)]
    known = [iou for iou in each if not math.isnan(iou)]
    result = {"iou": _ratio(shared.sum(), union.sum(), math.nan), "mean_iou": _ratio(sum(known), len(known), math.nan)}
    result |= {f"iou/{name}": iou for name, iou in zip(names, each, strict=False)}
    for name in _CLASSIFIERS:
        right, said, true = (sums[name][key] for key in ("right", "said", "true"))
        result[f"{name}/precision"], result[f"{name}/recall"] = _ratio(right, said), _ratio(right, true)
        result[f"{name}/f1"] = _ratio(2 * right, said + true)
    return result


def _ratio(part: float, whole: float, of_nothing: float = 0.0) -> float:
    return float(part / whole) if whole else of_nothing
