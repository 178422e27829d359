"""When `fit` validates, and the forms that its `val` may take."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxpar._activity import doing
from jaxpar._errors import InputError, check_count
from jaxpar.cluster import on_first_rank
from jaxpar.data import as_source, is_array, is_field, quick_fingerprint

Scores = Mapping[str, float]


@dataclass(frozen=True)
class Timetable:
    """When `fit` logs and validates."""

    log_every: int
    val_every_steps: int | None
    val_every_epochs: int | None

    def __post_init__(self) -> None:
        for name, interval in vars(self).items():
            check_count(name, interval, optional=name != "log_every")

    def validates(self, step: int, finished_epoch: int | None) -> bool:
        by_steps = self.val_every_steps and step % self.val_every_steps == 0
        by_epochs = finished_epoch and self.val_every_epochs and finished_epoch % self.val_every_epochs == 0
        return bool(by_steps or by_epochs)


class Validation:
    """Scores the model on what `val` names: data, a function of the trainer, or a dict of those.

    Args:
        ask: Calls a function of the user's with the trainer.
        evaluate: Scores data.
        ema: Whether `evaluate` scores the moving average of the weights.

    Attributes:
        averaged: How the keys of the average's scores begin. A function scores whatever it likes, so none is its.
    """

    def __init__(self, val: Any, ask: Callable[[Any], Any], evaluate: Callable[[Any], Scores], ema: bool) -> None:
        named = {f"val/{name}": each for name, each in val.items()} if _holds_data_sets(val) else {"val": val}
        self._ask, self._evaluate = ask, evaluate
        self._named = {prefix: each if _is_function(each) else as_source(each) for prefix, each in named.items()}
        self.averaged = tuple(f"{name}/" for name, each in self._named.items() if ema and not _is_function(each))
        if any(getattr(each, "is_endless", False) for each in self._named.values()):
            raise InputError("A mixture has no end, so it can't be val. Pass a dict of its sources.")

    def __call__(self) -> dict[str, float]:
        """The scores, under keys that start with "val/"."""
        return {key: x for prefix, each in self._named.items() for key, x in self._scores(prefix, each).items()}

    def _scores(self, prefix: str, what: Any) -> dict[str, float]:
        if not _is_function(what):
            return _prefixed(prefix, self._evaluate(what))
        with doing("running the val function", slow=True):
            scores = self._ask(what)
        # Rank 0's answer counts, so that all hosts agree on the best checkpoint and on stopping.
        return on_first_rank(lambda: _prefixed(prefix, scores))

    def fingerprint(self) -> dict[str, str]:
        sources = {prefix: each for prefix, each in self._named.items() if not _is_function(each)}
        digests = {f"{prefix} {k}": x for prefix, each in sources.items() for k, x in quick_fingerprint(each).items()}
        return {"sets": "data" if sources else "a function", **digests}


def _is_function(val: Any) -> bool:
    return callable(val) and not hasattr(val, "__getitem__")


def _holds_data_sets(val: Any) -> bool:
    """Tells `{"clean": data, "noisy": data}` from `{"image": array, "label": array}`."""

    def is_column(value: Any) -> bool:
        return is_array(value) or is_field(value) or (isinstance(value, list) and is_array(value[0]))

    return isinstance(val, Mapping) and bool(val) and not any(is_column(value) for value in val.values())


def _prefixed(prefix: str, scores: Any) -> dict[str, float]:
    if not isinstance(scores, Mapping) or any(np.ndim(value) or isinstance(value, str) for value in scores.values()):
        raise InputError(f"A val function must return a dict of numbers, such as {{'mAP': 0.8}}, not {scores!r}.")
    return {f"{prefix}/{name}": float(value) for name, value in scores.items()}
