"""Notices a batch norm whose inputs lie so far from 0 that the fast variance, mean(x²) - mean(x)², is mostly rounding.

It reads the running statistics on the host, so a step pays nothing.
"""

import logging
from collections import Counter

import numpy as np

from jaxpar._errors import shorten
from jaxpar.data._loader import Loaded
from jaxpar.trainer._engine import Engine

_log = logging.getLogger("jaxpar")

_WORST_RATIO = 1e5  # Of mean² to variance. Beyond it, float32 gets the variance wrong by over 1%.
_SMALLEST_VARIANCE = 0.01  # So that a constant input near 0 doesn't count.


class VarianceWatch:
    def __init__(self, engine: Engine, first: Loaded) -> None:
        self._engine = engine
        surveys = engine.surveys(engine.steps.update.calls, first) if engine.precision.name != "float64" else []
        self._updates = Counter(norm for survey in surveys for norm in survey.fast_norms)  # In each microbatch.
        self._before = self._read()

    def _read(self) -> tuple[int, dict[str, np.ndarray]]:
        state = self._engine.state
        names = [name for mean, var, _ in self._updates for name in (mean, var)]
        applied = self._engine.step - int(np.asarray(state.skipped)) if names else 0
        return applied, {name: np.array(state.stats[name], np.float64) for name in names}

    def look(self) -> None:
        """Waits for the steps so far, and works out what they measured from how the running statistics have moved."""
        (first, before), (last, now) = self._before, self._read()
        overruled = float(np.asarray(self._engine.state.scalars["batch_norm_momentum"]))
        faulty = []
        for (mean, var, momentum), updates in self._updates.items():
            updates *= max(last - first, 0) * self._engine.placement.layout.microbatches
            if (kept := (overruled if overruled >= 0 else momentum) ** updates) < 1:
                means, variances = ((now[name] - kept * before[name]) / (1 - kept) for name in (mean, var))
                if (means**2 > _WORST_RATIO * np.maximum(variances, _SMALLEST_VARIANCE)).any():
                    faulty.append(mean.removesuffix("mean").rstrip("/") or "model")
        self._before = last, now
        if faulty:
            self._updates.clear()
            _log.warning(
                "The inputs of the batch norm(s) %s have a mean over 300 times their deviation, so their variance is "
                "mostly rounding. Centre the inputs, or build the layer with use_fast_variance=False.",
                shorten(faulty),
            )
