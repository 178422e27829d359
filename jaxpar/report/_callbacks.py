"""Callbacks: the user's own code, which `fit` calls at its start and end, and after steps and validations."""

import json
import logging
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxpar._errors import InputError, check_count
from jaxpar.report._records import find_metric
from jaxpar.report._trackers import Tracker
from jaxpar.runs import is_higher_better
from jaxpar.storage import jsonable

_log = logging.getLogger("jaxpar")
_HOOKS = ("on_start", "on_step", "on_eval", "on_epoch", "on_log", "on_end")

Logs = Mapping[str, float]


class Callback:
    """Override the hooks you need; any object with one of them will do. They run on every host.

    A hook may call the trainer's `stop`, `set_scalar`, `log`, `save` and `restore`. Hooks run before the step's
    checkpoint is saved.
    """

    def on_start(self, trainer: Any, logs: Logs) -> None:
        """Before the first step of each `fit`, also of a resumed one."""

    def on_step(self, trainer: Any, logs: Logs) -> None:
        """After each step, with that step's metrics. Reading one makes the host wait for the step."""

    def on_eval(self, trainer: Any, logs: Logs) -> None:
        """After each validation, with its record of the history: `"val/loss"` and so on."""

    def on_epoch(self, trainer: Any, logs: Logs) -> None:
        """After each epoch and its validation, with its record of the history."""

    def on_log(self, trainer: Any, logs: Logs) -> None:
        """For each line of `metrics.jsonl`, with its "kind". It may come a few steps after the line's own."""

    def on_end(self, trainer: Any, logs: Logs) -> None:
        """When a `fit` ends or is stopped, after its last checkpoint. "interrupted" is 1 after a signal."""

    def state_dict(self) -> Any:
        """What to keep in checkpoints: numbers, strings, lists and dicts."""

    def load_state_dict(self, state: Any) -> None:
        """Takes back what `state_dict` gave."""


class EarlyStopping(Callback):
    """Stops once `patience` validations in a row have not beaten the best by more than `min_delta`.

    Args:
        metric: A validation metric such as "accuracy", or "train/loss". NaN is never an improvement.
        higher_is_better: Needed unless the name is a well-known one, such as "loss", "mse", "accuracy" or "mAP".
    """

    def __init__(
        self, metric: str = "loss", patience: int = 3, *, min_delta: float = 0.0, higher_is_better: bool | None = None
    ) -> None:
        check_count("patience", patience)
        self._metric, self._patience, self._min_delta = metric, patience, min_delta
        self._sign = 1 if is_higher_better(metric, higher_is_better) else -1
        self._best, self._waited = -math.inf, 0

    def on_start(self, trainer: Any, logs: Logs) -> None:
        self._stop_if_spent(trainer)

    def on_eval(self, trainer: Any, logs: Logs) -> None:
        value = self._sign * logs[find_metric(self._metric, logs)]
        if value > self._best + self._min_delta:
            self._best, self._waited = value, 0
        else:
            self._waited += 1
        self._stop_if_spent(trainer)

    def _stop_if_spent(self, trainer: Any) -> None:
        if self._waited >= self._patience:
            _log.info("Stopping early: %s has not improved in %d validations.", self._metric, self._waited)
            trainer.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self._metric, "best": self._best, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["metric"] == self._metric:
            self._best, self._waited = state["best"], state["waited"]


class Callbacks:
    """A trainer's callbacks. Stored state is matched by class name, so adding or removing one disturbs no other."""

    def __init__(self, callbacks: Iterable[Any], trainer: Any) -> None:
        self._trainer = weakref.ref(trainer)  # A cycle would keep a deleted trainer's arrays on the devices.
        self._named: dict[str, Any] = {}
        seen: Counter[str] = Counter()
        callbacks = list(callbacks)
        self.trackers = [each for each in callbacks if isinstance(each, Tracker)]
        for callback in (each for each in callbacks if not isinstance(each, Tracker)):
            if isinstance(callback, type) or not any(hasattr(callback, hook) for hook in _HOOKS):
                raise InputError(f"{callback!r} is not a callback. Pass an object with one of {', '.join(_HOOKS)}.")
            name = type(callback).__name__
            seen[name] += 1
            self._named[f"{name}/{seen[name]}"] = callback
        self._hooks: dict[str, list[Callable[..., None]]] = {}
        for hook in _HOOKS:  # The empty ones that `Callback` gives are left out, since any hook slows the loop.
            methods = [getattr(each, hook) for each in self._named.values() if hasattr(each, hook)]
            self._hooks[hook] = [x for x in methods if getattr(x, "__func__", None) is not vars(Callback)[hook]]

    def has(self, hook: str) -> bool:
        return bool(self._hooks[hook])

    def call(self, hook: str, logs: Logs) -> None:
        for method in self._hooks[hook]:
            method(self._trainer(), dict(logs) if isinstance(logs, dict) else logs)

    def warn_if_unvalidated(self) -> None:
        if any(isinstance(callback, EarlyStopping) for callback in self._named.values()):
            _log.warning("EarlyStopping watches validations, and this fit has none. Pass val=.")

    def state(self) -> dict[str, Any]:
        states = {name: each.state_dict() for name, each in self._named.items() if hasattr(each, "state_dict")}
        return json.loads(json.dumps(states, default=jsonable))

    def load_state(self, states: Mapping[str, Any]) -> None:
        for name, callback in self._named.items():
            if states.get(name) is not None:
                callback.load_state_dict(states[name])
