"""When to save, and which checkpoints to keep."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxpar._errors import InputError, check_count
from jaxpar.runs._direction import is_higher_better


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
    """With what it leaves out taken from the run's `stored` policy, or else from a new run's."""
    known = {"keep_latest": 2, "keep_best": 1, **stored}
    taken = {name: known[name] for name in ("keep_latest", "keep_best") if getattr(policy, name) is None}
    if policy.best_by is None and policy.higher_is_better is None:
        with contextlib.suppress(InputError):  # A stored run may never have been told its metric's direction.
            policy = replace(policy, best_by=known.get("best_by"), higher_is_better=known.get("higher_is_better"))
    return replace(policy, **taken)


@dataclass(frozen=True)
class Score:
    """`edition` counts how often the validation data had changed. Only scores of one `contest` can be compared."""

    metric: str
    value: float
    higher_is_better: bool
    edition: int = 0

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


def best_of(scores: Mapping[int, Score | None], policy: Checkpoints) -> list[int]:
    return ranked(scores)[: policy.keep_best]


def worth_keeping(scores: Mapping[int, Score | None], policy: Checkpoints) -> set[int]:
    """The latest, and the best of each contest."""
    assert policy.keep_latest is not None
    kept = set(sorted(scores)[-policy.keep_latest :])
    for contest in {score.contest for score in scores.values() if score}:
        rivals = {step: score for step, score in scores.items() if score and score.contest == contest}
        kept.update(best_of(rivals, policy))
    return kept
