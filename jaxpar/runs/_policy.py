"""When to save, how checkpoints are ranked, and which of them are kept."""

import contextlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxpar._errors import InputError, check_count

_LOWER = "loss|err|error|perplexity|r?mse|mae|nll|ppl|wer|cer|fid"
_HIGHER = r"accuracy|acc|m?iou|precision|recall|f\d|auc|auroc|m?ap|dice|kappa|bleu\d?|rouge[12l]?|cider|psnr|ssim"
_PLACE = r"(top|rank) ?\d+"
# Words that say what a metric is taken over, and so can't turn it round.
_NEUTRAL = (
    rf"{_PLACE}|val|train|test|mean|average|total|macro|micro|weighted|instance|class|pixel|word|token|rate|score"
)


def is_higher_better(metric: str, stated: bool | None) -> bool:
    """Whether more of a metric is better. Unless the user has `stated` it, the name must be a well-known one."""
    if stated is not None:
        return stated
    name = re.sub(r"[^a-z\d]+", " ", metric.rpartition("/")[2].lower()).strip()
    for higher, core in ((False, _LOWER), (True, f"{_HIGHER}|{_PLACE}")):
        if re.fullmatch(rf"(({_NEUTRAL}) )*({core})( ({_NEUTRAL}))*", name):
            return higher
    raise InputError(f"Is a higher {metric!r} better? Say so with higher_is_better=True or False.")


@dataclass(frozen=True, kw_only=True)
class Checkpoints:
    """When `fit` saves, besides at its end and on SIGTERM or Ctrl-C, and what it keeps.

    A run remembers `keep_latest`, `keep_best` and `best_by`, for a rerun that leaves them out.

    Attributes:
        every_steps: Save whenever the step count is a multiple of this.
        every_epochs: Save after every so many epochs; None for never.
        every_minutes: Save when this much time has passed since the last save; None for never.
        keep_latest: How many of the newest to keep. A new run keeps two, so that a damaged one has a fallback.
        keep_best: How many of the best to keep as well; one in a new run. A score among them is saved whatever the
            intervals.
        best_by: A validation metric such as "accuracy", or "train/loss". By default the validation loss.
        higher_is_better: Needed unless the name is a well-known one, such as "loss", "mse", "accuracy" or "mAP".
    """

    every_steps: int | None = None
    every_epochs: int | None = 1
    every_minutes: float | None = 10
    keep_latest: int | None = None
    keep_best: int | None = None
    best_by: str | None = None
    higher_is_better: bool | None = None

    def __post_init__(self) -> None:
        check_count("every_steps", self.every_steps, optional=True)
        check_count("every_epochs", self.every_epochs, optional=True)
        check_count("keep_latest", self.keep_latest, optional=True)
        check_count("keep_best", self.keep_best, 0, optional=True)
        is_higher_better(self.best_by or "loss", self.higher_is_better)
        if self.every_minutes is not None and not self.every_minutes > 0:
            raise InputError(f"every_minutes must be positive or None, not {self.every_minutes}.")


def completed(policy: Checkpoints, stored: Mapping[str, Any]) -> Checkpoints:
    """Fills in what `policy` leaves out, from the run's `stored` policy or else with a new run's defaults."""
    known = {"keep_latest": 2, "keep_best": 1, **stored}
    taken = {name: known[name] for name in ("keep_latest", "keep_best") if getattr(policy, name) is None}
    if policy.best_by is None and policy.higher_is_better is None:
        with contextlib.suppress(InputError):  # A stored run may never have been told its metric's direction.
            policy = replace(policy, best_by=known.get("best_by"), higher_is_better=known.get("higher_is_better"))
    return replace(policy, **taken)


@dataclass(frozen=True)
class Score:
    """The number by which a checkpoint is ranked. Only scores of the same `contest` can be compared.

    Attributes:
        edition: How often the run's validation data had changed before.
        averaged: Whether it is the score of the weights' moving average.
    """

    metric: str
    value: float
    higher_is_better: bool
    edition: int = 0
    averaged: bool = False

    @property
    def contest(self) -> tuple[str, int]:
        return self.metric, self.edition


def ranked(scores: Mapping[int, Score | None]) -> list[int]:
    """The steps from best to worst, in the contest of the newest score. NaN is left out, and the earlier wins a tie."""
    scored = {step: score for step, score in scores.items() if score is not None}
    if not scored:
        return []
    newest = scored[max(scored)]
    sign = -1 if newest.higher_is_better else 1
    usable = [step for step, x in scored.items() if x.contest == newest.contest and not math.isnan(x.value)]
    return sorted(usable, key=lambda step: (sign * scored[step].value, step))


def worth_keeping(scores: Mapping[int, Score | None], policy: Checkpoints) -> set[int]:
    """The steps that the policy keeps: the latest ones, and the best of each contest."""
    assert policy.keep_latest is not None
    kept = set(sorted(scores)[-policy.keep_latest :])
    for contest in {score.contest for score in scores.values() if score}:
        rivals = {step: score for step, score in scores.items() if score and score.contest == contest}
        kept.update(ranked(rivals)[: policy.keep_best])
    return kept
