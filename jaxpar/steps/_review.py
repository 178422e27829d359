"""The one rule: a step gives what the user's function gives on one device and the real rows, or it is refused."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from jaxpar._errors import InputError, shorten, users_line
from jaxpar._jaxpr import Crossing, Frames, Kind
from jaxpar._trees import PyTree
from jaxpar.models import UnknownId
from jaxpar.parallel import Batch, Layout, count_of, layout_of, with_count
from jaxpar.steps._description import Call, TrainState
from jaxpar.steps._model import FP8_SCALES, Weights
from jaxpar.steps._sites import Recorder
from jaxpar.steps._survey import Survey, definition_of, shapes_for_survey, survey

_VOUCH = "If each row's result does depend on that row alone, put the code into jaxpar.parallel.per_device."
_FIXES = {
    Kind.COMBINES: "For a loss or a metric, drop the .mean() and return one value per example, or "
    f"jaxpar.Mean(values, weights). {_VOUCH}",
    Kind.DRAWS: "Draw row by row, as in jax.vmap(lambda key: jax.random.normal(key, shape))(ctx.keys).",
    Kind.PLACE: "Keep what differs by row in the data, or draw it from ctx.keys.",
    Kind.COUNT: "Take the number of rows from the arrays, and use it for shapes only.",
    Kind.UNEVEN: "Join only arrays with equally many entries for each row.",
    Kind.UNKNOWN: _VOUCH,
    Kind.CONTEXT: "To set a variable, let the loss only add ctx.sum(...) to it, and apply that in after_step.",
    Kind.GRADIENT: "Normalise each row on its own there, as LayerNorm does, or use running statistics.",
    Kind.UNMASKED: "A batch is short, so mask its padding with ctx.gather(ctx.valid).",
}


class Reviewer:
    """Surveys each function once for each shape of an example, and tells from that how a step must run it."""

    def __init__(self, traced: Callable[..., Weights], layout: Layout) -> None:
        """`traced` takes a call and then the arguments of a survey's `Traced`. `layout` is that of a full batch."""

        @functools.lru_cache(maxsize=64)
        def surveyed(call: Call, structure: Any, leaves: tuple[Any, ...], real_rows: int | None) -> Survey:
            state, batch = jax.tree.unflatten(structure, leaves)
            return survey(call.fn, functools.partial(traced, call), state, batch, real_rows)

        self._surveyed, self._layout = surveyed, layout
        self.check_ids = IdCheck(traced)

    def survey(self, call: Call, state: TrainState, batch: Batch) -> Survey:
        """A function that fails with other numbers of rows is surveyed with the batch's own, if that is known."""
        found, count = self._survey(call, state, batch), count_of(batch)
        if found.error is None or count is None:
            return found
        return dataclasses.replace(self._survey(call, state, batch, max(count.real, 1)), crossing=found.crossing)

    def _survey(self, call: Call, state: TrainState, batch: Batch, real_rows: int | None = None) -> Survey:
        leaves, structure = jax.tree.flatten(shapes_for_survey(state, batch))
        return self._surveyed(call, structure, tuple(leaves), real_rows)

    def fingerprint(self, call: Call, state: TrainState, example: PyTree) -> dict[str, str]:
        """Digests how each term, metric and statistic is computed. It is empty if the function can't be traced."""
        batch = Batch(example, jax.ShapeDtypeStruct((0,), "int32"), self._layout)
        return self.survey(call, state, with_count(batch, self._layout.batch_size)).digests()

    def needs_count(self, calls: Sequence[Call], state: TrainState, batch: Batch) -> bool:
        """Whether a step must be told how many rows of such a batch are real."""
        surveys = (self._survey(call, state, batch) for call in calls)
        return any(x.crossing or x.unmasked or (x.combined and layout_of(batch).microbatches > 1) for x in surveys)

    def may_cut(self, calls: Sequence[Call], state: TrainState, batch: Batch) -> bool:
        """Whether these functions give the same result however their batch is cut into microbatches."""
        is_open = layout_of(batch).microbatches == 1 and not any(x.startswith(FP8_SCALES) for x in state.stats)
        return is_open and all(self._survey(call, state, batch).is_by_row for call in calls)

    def counted(self, calls: Sequence[Call], state: TrainState, batch: Batch, rows: int) -> Batch:
        """The batch, with its number of real `rows` attached if any of these functions needs that."""
        return with_count(batch, rows) if self.needs_count(calls, state, batch) else batch

    def needs_whole_batch(self, call: Call, state: TrainState, batch: Batch) -> bool:
        """Whether the function must get all real rows at once and no padding. If it can't, it is refused."""
        layout, count, found = layout_of(batch), count_of(batch), self.survey(call, state, batch)
        if count is None and self.needs_count([call], state, batch):
            raise InputError(
                "This function must know how many rows of its batch are real, but the batch was made for another. "
                "Take batches from the trainer whose step you call."
            )
        if call.training:
            _refuse_lost_writes(found, state.stats, definition_of(call.fn))
        rows = layout.batch_size if count is None else count.real
        need = _need(found, layout, is_short=rows < layout.batch_size)
        if need is None:
            return False
        is_divided = layout.lanes or (layout.microbatches > 1 and call.training)
        if found.error and is_divided and self._survey(call, state, batch, layout.batch_size).error:
            raise found.error  # The number of rows isn't at fault.
        if is_divided or need.kind is Kind.PER_DEVICE:
            raise InputError(
                _refusal(dataclasses.replace(need, frames=[*need.frames, *definition_of(call.fn)]), layout)
            )
        short = self._survey(call, state, batch, max(rows, 1)) if rows < layout.batch_size else Survey()
        if short.error and not self._survey(call, state, batch, layout.batch_size).error:
            raise InputError(
                f"{short.crossing}. It fails on a batch of {rows} in place of {layout.batch_size}. Take sizes from the "
                "arrays, or give it only full batches: pass drop_last=True to fit, and evaluate or predict a multiple "
                "of batch_size."
            ) from short.error
        return True


def _need(found: Survey, layout: Layout, *, is_short: bool) -> Crossing | None:
    if layout.microbatches == 1:
        return found.crossing or (found.unmasked if is_short else None)
    # What microbatches only add to a variable comes to the same as what the whole batch would.
    replaced = (fact.combined for name, fact in found.written.items() if fact.adds_to != name)
    return found.crossing or found.combined or next(filter(None, replaced), None)


def _refusal(need: Crossing, layout: Layout) -> str:
    if need.kind is Kind.PER_DEVICE:
        return f"{need}, so its result would change with the devices. Move it out of per_device."
    if layout.microbatches > 1:
        limit = f"with accumulate={layout.microbatches} it would see one microbatch at a time"
        return f"{need}, but {limit}. {_FIXES[need.kind]} Otherwise, use accumulate=1."
    return (
        f"{need}, but with exact= it would see one lane's rows at a time. {_FIXES[need.kind]} To reach other rows, "
        "use ctx.sum, ctx.mean, ctx.gather and ctx.index. Otherwise, leave out exact=."
    )


def _refuse_lost_writes(found: Survey, stats: Collection[str], definition: Frames) -> None:
    # NNX's SpectralNorm and WeightNorm overwrite the weights of their `layer_instance` for one call, as they should.
    if parameters := [name for name in found.written if name not in stats and "layer_instance/" not in name]:
        line = users_line([*found.written_at[parameters[0]], *definition])
        raise InputError(
            f"The loss writes to the parameter(s) {shorten(parameters)} at {line}, which would be lost after each "
            "step. Write them in a function that you give as Trainer(after_step=...), or use a local variable."
        )
    if found.dropped:
        line = users_line([*next(iter(found.dropped.values())), *definition])
        raise InputError(
            f"The updates of {shorten(found.dropped)} at {line} never reach the model. Return an Equinox State after "
            "the loss's terms and metrics. Pass an NNX module through nnx.remat, nnx.vmap or nnx.jit, not JAX's own."
        )


class IdCheck:
    """Raises `UnknownId` if one of these functions would pass too large an id of a batch to a `Bert` or a `Gpt2`.

    Only if a batch holds an integer beyond the vocabulary is the function traced again, with that batch as constants,
    so that the table sees the ids and can tell. The step itself is left as it is.
    """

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
