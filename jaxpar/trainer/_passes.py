"""One pass over the data that changes no weight: evaluation and prediction."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxpar import cluster
from jaxpar._activity import doing, waiting_for
from jaxpar._errors import InputError, check_count
from jaxpar._trees import PyTree, fingerprint, named_leaves
from jaxpar.cluster import agree, claimed_by_all, on_first_rank
from jaxpar.data import (
    Collate,
    Loaded,
    Pick,
    Sampler,
    agree_on_batch,
    agree_on_examples,
    as_source,
    data_fingerprint,
    digest,
)
from jaxpar.metrics import Totals, add_into, check_faults
from jaxpar.parallel import layout_of
from jaxpar.report import ProgressReport
from jaxpar.runs import (
    DONE,
    SKIPPED,
    TO_DO,
    Predictions,
    PredictionWriter,
    checksums,
    load_predictions,
)
from jaxpar.steps import OVERFLOW, Call, Outputs, TrainState
from jaxpar.storage import Location
from jaxpar.trainer._engine import Engine
from jaxpar.trainer._queue import InFlight
from jaxpar.trainer._tolerance import Unreadable, warn_of_non_finite_score

Sink = Callable[[Loaded, np.ndarray, PyTree, np.ndarray], None]


class Pass:
    """Takes each example of `data` once. All hosts make it and call its methods together."""

    def __init__(
        self,
        engine: Engine,
        data: Any,
        batch_size: int | None,
        sampler: Sampler | None,
        collate: Collate | None,
        seed: int | None = None,
    ) -> None:
        self._engine, self._collate, self._seed = engine, collate, engine.seed if seed is None else int(seed)
        check_count("batch_size", batch_size, optional=True)
        self._source = as_source(data)
        self._schedule = engine.schedule(self._source, batch_size, sampler=sampler)
        self._steps = self._schedule.epoch_steps(0)
        self.unreadable = Unreadable(engine.tolerance.unreadable_examples)
        agree({"data length": self._schedule.length, "number of steps": self._steps, "seed": self._seed})

    def evaluate(self, state: TrainState) -> dict[str, float]:
        merged: Any = None

        def merge(_: Loaded, totals: Totals) -> None:
            nonlocal merged
            check_faults(totals)
            merged = add_into(merged, totals)

        steps = self._engine.steps
        self._run("evaluate", partial(steps.score, state), steps.eval_calls, self._schedule.single_pass(), 0, merge)
        scores = dict(merged)
        if not math.isfinite(scores["loss"]):
            warn_of_non_finite_score()
        if self._engine.tolerance.unreadable_examples:
            scores["unreadable"] = float(len(self.unreadable.reasons))
        return scores

    def predict(self, state: TrainState, fn: Callable[..., Any]) -> PyTree:
        arrays: PyTree = None
        length = self._schedule.length
        pieces = []  # Of an iterable, whose length shows only at its end.

        def keep(loaded: Loaded, indices: np.ndarray, rows: PyTree, readable: np.ndarray) -> None:
            nonlocal arrays
            if length is None:
                pieces.append(rows)
                return
            if arrays is None:
                arrays = jax.tree.map(lambda x: np.zeros((length, *x.shape[1:]), x.dtype), rows)
            for array, part in zip(jax.tree.leaves(arrays), jax.tree.leaves(rows), strict=True):
                array[indices] = part

        self._predict(state, fn, self._schedule.single_pass(), 0, keep, own=False)
        return jax.tree.map(lambda *parts: np.concatenate(parts), *pieces) if pieces else arrays

    def predict_into(self, folder: Location, state: TrainState, fn: Callable[..., Any]) -> Predictions:
        """Writes the rows to a folder. Those that it holds already are kept, if they are from the same inputs."""
        weights = {name: fingerprint(self._engine.placement.to_host(w)) for name, w in sorted(state.weights.items())}
        settings = {"seed": self._seed, "precision": self._engine.precision.name}
        picks = self._schedule.single_pass()
        first = last = next(picks)

        def is_unfinished(pick: Pick) -> bool:
            return bool(pick.indices.max() >= len(status) or (status[pick.indices] == TO_DO).any())

        def to_load() -> Iterator[Pick]:
            nonlocal last
            for last in itertools.chain([first], picks):
                if last is first or compares or is_unfinished(last):
                    yield last

        def needs_step(loaded: Loaded) -> bool:
            """Refuses other inputs. The first step is always taken, to tell whether the function is the same."""
            for index, checksum in self._inputs_of(loaded).items() if compares else ():
                if index < len(inputs) and inputs[index] not in (0, checksum):
                    raise InputError(
                        f"The predictions in {folder} were made with other data: example {index} has changed. Use "
                        "another folder. If a collate function pads with anything but zeros at the end, the batches "
                        "must be the same as before."
                    )
            return loaded.pick is first or is_unfinished(loaded.pick)

        def store(loaded: Loaded, indices: np.ndarray, rows: PyTree, readable: np.ndarray) -> None:
            if is_unfinished(loaded.pick):
                found = self._inputs_of(loaded) if compares or writer.keeps_checksums else {}
                writer.write(indices, rows, readable, np.array([found.get(x, 0) for x in indices.tolist()], np.uint32))
            else:
                writer.check(indices, rows, readable)

        with claimed_by_all(folder):
            with doing("opening the prediction folder", patient=True):
                data = on_first_rank(lambda: self._fingerprint(first))
                origin = {"weights": {"all": fingerprint(weights)}, "data": data, "seed or precision": settings}
                writer = PredictionWriter(folder, self._schedule.length, origin)
                status, inputs = on_first_rank(writer.marks)
            self.unreadable.add(
                {int(i): f"Example {i} couldn't be read earlier" for i in np.flatnonzero(status == SKIPPED)}
            )
            if compares := writer.must_compare(status):  # Nothing shows what such a row was made from.
                status = np.where((status == DONE) & (inputs == 0), TO_DO, status)
            done = 0 if compares else max(int(np.count_nonzero(status)) // self._schedule.batch_size - 1, 0)
            try:
                self._predict(state, fn, to_load(), done, store, own=True, needs_step=needs_step)
            finally:
                writer.flush()
            cluster.barrier()
            on_first_rank(lambda: writer.finish(int(last.indices[-1]) + 1))
        return load_predictions(folder)

    def _inputs_of(self, loaded: Loaded) -> dict[int, int]:
        """The checksums of this host's readable examples, by index."""
        pick, slots = loaded.pick, np.flatnonzero(loaded.batch.valid)
        rows = self._engine.placement.host_slots(len(pick.indices), pick.padded_rows)[1][slots]
        return dict(zip(pick.indices[rows].tolist(), checksums(loaded.batch.data, slots).tolist(), strict=True))

    def _fingerprint(self, first: Pick) -> dict[str, str]:
        if first.examples is None:
            return data_fingerprint(self._source, is_collated=self._collate is not None)
        return {"length": "unknown", "first example": digest(first.examples[0])}

    def _predict(
        self,
        state: TrainState,
        fn: Callable[..., Any],
        picks: Iterable[Pick],
        done: int,
        sink: Sink,
        *,
        own: bool,
        needs_step: Callable[[Loaded], bool] = lambda _: True,
    ) -> None:
        """Hands each step's real rows to `sink`. With `own`, each host's sink gets only the rows of its devices."""
        first_forms: dict[str, str] = {}

        def unpad(loaded: Loaded, result: tuple[Outputs, jax.Array]) -> None:
            indices, layout, placement = loaded.pick.indices, layout_of(loaded.batch), self._engine.placement
            if own:
                rows, ((outputs, overflowed), readable) = placement.own_rows_to_host(result, layout, len(indices))
                indices = indices[rows]
            else:
                (outputs, overflowed), readable = placement.rows_to_host(result, layout, len(indices))
            if np.any(overflowed):
                raise InputError(f"In the predict function, ctx.sum met {OVERFLOW}")
            for name, output in named_leaves(outputs).items():
                if first_forms.setdefault(name, form := f"{output.dtype} {output.shape[1:]}") != form:
                    raise InputError(
                        f"The predict function's output {name!r} has rows of {first_forms[name]} in one batch and "
                        f"{form} in another. Pad it to one shape, and cast it to one type, inside the function."
                    )
            for output in jax.tree.leaves(outputs):
                output[~readable] = 0
            sink(loaded, indices, outputs, readable)

        step, call = self._engine.steps.predict(fn)
        self._run(
            "predict", lambda batch: step(state, batch, np.uint32(self._seed)), [call], picks, done, unpad, needs_step
        )

    def _run(
        self,
        label: str,
        step: Callable[..., Any],
        calls: list[Call],
        picks: Iterable[Pick],
        done: int,
        read: Callable[[Loaded, Any], None],
        needs_step: Callable[[Loaded], bool] = lambda _: True,
    ) -> None:
        what = f"a step of {label}"
        batches = self._engine.loader(self._source, self._schedule, self._collate, self._seed).batches(picks)
        loaded: Loaded | None = None
        with (
            self._engine.explaining(calls, lambda: loaded.batch if loaded else None),
            contextlib.closing(batches),
            ProgressReport(label, done, self._steps, quiet=self._engine.quiet) as progress,
        ):

            def finished(loaded: Loaded, result: Any) -> None:
                read(loaded, result)
                progress.advance(len(loaded.pick.indices))

            running = InFlight(what, finished)
            for number, loaded in enumerate(batches):
                self.unreadable.add(loaded.unreadable)
                if not needs_step(loaded):
                    progress.advance(len(loaded.pick.indices))
                    continue
                self._engine.check_values(calls, loaded)
                if number == 0:
                    agree_on_examples(loaded.pick)
                    agree_on_batch(loaded.pick.indices, loaded.batch.data)
                    self._engine.rehearse(calls, loaded, self._schedule.row_counts(0))
                loaded = self._engine.counted(calls, loaded)
                with waiting_for(what):
                    result = step(self._engine.place(loaded.batch))
                running.add(loaded, result)
                self._engine.between_batches()
            running.drain()
        self.unreadable.share()
