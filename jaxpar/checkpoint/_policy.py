"""When to save, and which checkpoints to keep."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from jaxpar._errors import InputError, check_count


@dataclass(frozen=True, kw_only=True)
class Checkpoints:
    """When `fit` saves, besides at its end and on SIGTERM or Ctrl-C, and what it keeps.

    Attributes:
        every_steps: Save whenever the step count is a multiple of this.
        every_epochs: Save after every so many epochs; None for never.
        every_minutes: Save when this much time has passed since the last save.
        keep_latest: How many of the newest to keep. With two, a damaged one has a fallback.
        keep_best: How many of the best to keep as well. A score among them is saved whatever the intervals.
        best_by: A validation metric such as "accuracy", or any key of the history. By default the validation loss.
        higher_is_better: By default True, unless the metric's name contains "loss" or "error".
    """

    every_steps: int | None = None
    every_epochs: int | None = 1
    every_minutes: float | None = None
    keep_latest: int = 2
    keep_best: int = 1
    best_by: str | None = None
    higher_is_better: bool | None = None

    def __post_init__(self) -> None:
        check_count("every_steps", self.every_steps, optional=True)
        check_count("every_epochs", self.every_epochs, optional=True)
        check_count("keep_latest", self.keep_latest)
        check_count("keep_best", self.keep_best, 0)
        if self.every_minutes is not None and not self.every_minutes > 0:
            raise InputError(f"every_minutes must be positive or None, not {self.every_minutes}.")


@dataclass(frozen=True)
class Score:
    metric: str
    value: float
    higher_is_better: bool


def ranked(scores: Mapping[int, Score | None]) -> list[int]:
    """The steps from best to worst, by the metric of the newest score. NaN is left out, and the earlier wins a tie."""
    scored = {step: score for step, score in scores.items() if score is not None}
    if not scored:
        return []
    newest = scored[max(scored)]
    sign = -1 if newest.higher_is_better else 1
    usable = [step for step, score in scored.items() if score.metric == newest.metric and not math.isnan(score.value)]
    return sorted(usable, key=lambda step: (sign * scored[step].value, step))


def worth_keeping(scores: Mapping[int, Score | None], policy: Checkpoints) -> set[int]:
    """The latest, and the best by each metric that the run has been ranked by."""
    kept = set(sorted(scores)[-policy.keep_latest :])
    for metric in {score.metric for score in scores.values() if score}:
        rivals = {step: score for step, score in scores.items() if score and score.metric == metric}
        kept.update(ranked(rivals)[: policy.keep_best])
    return kept
