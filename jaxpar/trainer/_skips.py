"""What `fit` says of steps that were left undone for a NaN or an infinity, and when it gives up."""

import dataclasses
import logging

import jax
import numpy as np

from jaxpar import cluster
from jaxpar._activity import doing
from jaxpar._errors import shorten
from jaxpar._trees import named_leaves
from jaxpar.data import Feed, Loaded
from jaxpar.steps import Diagnosis, Finding
from jaxpar.trainer._engine import Engine
from jaxpar.trainer._tolerance import CAUSES

_log = logging.getLogger("jaxpar")


class Skips:
    """Explains skipped steps. All hosts see the same steps skipped, so they can look for the cause together.

    Attributes:
        fault: Why the run must stop, once it must. The loop saves its steps before it raises that.
    """

    def __init__(self, engine: Engine, feed: Feed) -> None:
        self._engine, self._feed, self._warned = engine, feed, False
        forward = engine.steps.forward
        self._diagnoses = [Diagnosis(forward, phase) for phase in forward.description.phases]
        self.fault: str | None = None

    def see(self, step: int, loaded: Loaded, in_a_row: int, loss_scale: float | None) -> None:
        """Takes a skipped step, the last of `in_a_row`, and the loss scale that it ran with."""
        is_allowed = in_a_row < self._engine.tolerance.non_finite_steps and not jax.config.values["jax_debug_nans"]
        if self.fault or (is_allowed and self._warned):
            return
        finding = self._finding(step, loaded)
        if loss_scale is not None and loss_scale > 1 and finding is None:
            return  # Skipping is how float16's loss scale is found.
        steps = f"Step {step}" if in_a_row == 1 else f"{in_a_row} steps in a row, up to step {step},"
        cause = self._explain(loaded, finding)
        if is_allowed:
            _log.warning("%s gave a non-finite loss or gradient, and no update. %s", steps, cause)
            self._warned = True
        else:
            self.fault = (
                f"{steps} gave a non-finite loss or gradient, and no update, so the weights are unharmed. {cause}"
            )

    def _explain(self, loaded: Loaded, finding: Finding | None) -> str:
        fields = self._faulty_fields(loaded)
        if finding and finding.place:  # The loss may well have dealt with a NaN in its data.
            hit = set(loaded.pick.indices[finding.rows].tolist())
            fields = {name: indices for name, indices in fields.items() if hit.intersection(indices)}
        parts = [
            f"{f'The field {name!r}' if name else 'The data'} holds a NaN or an infinity in {self._examples(indices)}."
            for name, indices in fields.items()
        ]
        if fields:
            parts.append("Replace such values before computing with them: a mask doesn't keep them out of a gradient.")
        elif finding and finding.place:
            examples = self._examples(loaded.pick.indices[finding.rows].tolist())
            phase = "" if finding.phase is None else f" of the phase {finding.phase!r}"
            parts.append(f"It first appears in {finding.place}{phase}, for {examples}.")
        else:
            parts.append(f"Its batch held {self._examples(loaded.pick.indices.tolist())}.")
        if finding and finding.parameters:
            parts.append(f"It reaches the gradients of {shorten(finding.parameters, 8)}.")
        return " ".join(parts if fields else [*parts, CAUSES])

    def _faulty_fields(self, loaded: Loaded) -> dict[str, list[int]]:
        """For each field that the loss reads, the examples of all hosts that aren't finite in it."""
        pick, own = loaded.pick, {}
        _, rows, _ = self._engine.placement.host_slots(len(pick.indices), pick.padded_rows)
        for name, slots in named_leaves(loaded.batch.data).items():
            faulty = ~np.isfinite(slots).reshape(len(slots), -1).all(1) & loaded.batch.valid
            if faulty.any() and self._engine.reads(self._engine.steps.calls, loaded, name):
                own[name] = pick.indices[rows[faulty]].tolist()
        found = cluster.gather(own)
        names = sorted({name for each in found for name in each})
        return {name: sorted({index for each in found for index in each.get(name, ())}) for name in names}

    def _finding(self, step: int, loaded: Loaded) -> Finding | None:
        """Looks for the layer at fault. It uses the present weights, which a few later steps may have moved."""
        engine = self._engine
        try:
            with doing("looking for the cause of a skipped step", patient=True), engine.precision.scope():
                state = dataclasses.replace(engine.state, step=engine.placement.replicate(np.int32(step - 1)))
                batch, rows = engine.place(loaded.batch), len(loaded.pick.indices)
                findings = (diagnosis(state, batch, rows) for diagnosis in self._diagnoses)
                return next((finding for finding in findings if finding.is_harmful), None)
        except Exception:  # Such as too little memory. An explanation is no reason to end a run.
            _log.debug("The skipped step couldn't be traced to a layer.", exc_info=True)
            return None

    def _examples(self, indices: list[int]) -> str:
        named = [self._feed.name_of(index) for index in indices[:5]]
        return f"example{'s' * (len(indices) > 1)} {shorten([*named, *indices[5:]])}"
