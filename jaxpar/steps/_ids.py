"""Finds a token id beyond a model's vocabulary on the host, before the step that would look it up and give NaN.

The step itself is left as it is. Each batch's largest integers are compared with the vocabulary. Only if one is too
large is the user's function traced again, with that batch as constants, so that the table sees the ids and can tell.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxpar.models import UnknownId
from jaxpar.parallel import Batch, Layout
from jaxpar.steps._description import Call
from jaxpar.steps._sites import Recorder
from jaxpar.steps._state import TrainState
from jaxpar.steps._survey import shapes_for_survey


class IdCheck:
    """Raises `UnknownId` if one of these functions would pass such an id of a host's batch to a `Bert` or a `Gpt2`."""

    def __init__(self, traced: Callable[..., Any]) -> None:
        self._traced = traced
        self._vocabulary: int | None = None
        self._cleared: set[tuple[Call, int]] = set()  # The fields that turned out to hold other numbers than ids.

    def __call__(self, calls: Sequence[Call], state: TrainState, batch: Batch) -> None:
        if self._vocabulary is None:
            tables = (weight for name, weight in state.weights.items() if name.endswith("words/embedding"))
            self._vocabulary = min((table.shape[0] for table in tables), default=0)
        for place, field in enumerate(jax.tree.leaves(batch.data) if self._vocabulary else ()):
            is_integer = len(field.shape) > 1 and field.dtype.kind in "iu"
            if is_integer and np.asarray(field).max(initial=0) >= self._vocabulary:
                for call in (call for call in calls if (call, place) not in self._cleared):
                    self._look_up(call, state, batch)
                    self._cleared.add((call, place))

    def _look_up(self, call: Call, state: TrainState, batch: Batch) -> None:
        rows, data = len(batch._marks), jax.tree.map(np.asarray, batch.data)
        marks = jax.ShapeDtypeStruct((rows,), np.int32)

        def run(state: TrainState, marks: jax.Array) -> None:
            known = dataclasses.replace(batch, data=data, _marks=marks, _layout=Layout(rows, 1, 1))
            with jax.ensure_compile_time_eval():
                self._traced(call, state, known, Recorder(rows, rows))

        try:
            jax.eval_shape(run, shapes_for_survey(state, batch)[0], marks)
        except UnknownId as error:
            raise error.with_traceback(None) from None
        except Exception:  # If the function has another fault, the step itself reports it.
            return
