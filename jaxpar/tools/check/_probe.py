"""Runs the real train step up to its gradients on any arrangement of rows, and reads what each layer gives."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxpar._trees import PyTree
from jaxpar.metrics import Metric, RealRows, Tally, check_faults, unpack
from jaxpar.nn import watching, without_state
from jaxpar.parallel import Batch, Placement, mark, spread, sum_type
from jaxpar.steps import (
    Context,
    Forward,
    Phase,
    StepDescription,
    StepOptions,
    TrainState,
    Weights,
    gradients_of,
    initial_state,
    terms_and_metrics,
)

_FLOAT32_PRODUCT = r"stablehlo\.(dot_general|convolution).*-> tensor<\S*f32>"
_TAPS = "jaxpar.check"
# What is mathematically zero, like the gradient of a bias before a batch norm, is all rounding. It needs a yardstick.
_SMALLEST_SIZE = 1e-3
_SHARE_OF_LARGEST_GRADIENT = 1e-2


@dataclass(frozen=True)
class Subject:
    """A step, and the weights and examples that it is checked on.

    Attributes:
        examples: One step's examples on the host, repeated if need be to fill the batch.
        step: The number of the step.
    """

    description: StepDescription
    weights: Weights
    examples: PyTree
    step: int
    has_optimizer: bool

    @property
    def options(self) -> StepOptions:
        return self.description.options

    def up_to_gradients(self, **changes: Any) -> "Subject":
        """The same step with no optimizer and no recomputation, and with these other options."""
        nothing = optax.with_extra_args_support(optax.identity())
        phases = tuple(replace(phase, optimizer=nothing) for phase in self.description.phases)
        options = replace(
            self.options, fsdp_group=None, exact=None, accumulate=1, remat=None, remat_level=None, **changes
        )
        return replace(self, description=replace(self.description, options=options, phases=phases, remat=frozenset()))

    def state(self, placement: Placement) -> TrainState:
        with self.options.numbers.scope():
            state = initial_state(self.description, placement, self.weights)
        return replace(state, step=placement.replicate(np.int32(self.step)))

    def batch(self, placement: Placement, rows: np.ndarray, valid: np.ndarray) -> Batch:
        """Puts these of the examples into the slots. A row takes its random keys along."""
        on_host = Batch(jax.tree.map(lambda column: column[rows], self.examples), mark(rows, valid), placement.layout)
        with self.options.numbers.scope():
            return placement.place_rows(on_host)


class Place(NamedTuple):
    """Something that two runs are compared at. `identity` tells apart those with one description."""

    description: str
    identity: Any = None


class Reading(NamedTuple):
    """`values`, and the `size` that a difference in them is measured against."""

    values: np.ndarray
    size: float


@dataclass(frozen=True)
class Observation:
    """What one run gave, in the order of computation. Only `results` decide, since a layer may have no rows."""

    layers: dict[Place, Reading]
    results: dict[Place, Reading]


@dataclass(frozen=True)
class _Added(Metric):
    """Sums over this device's real rows. Which arrays are tapped depends on sizes, so no survey could find its rows."""

    sums: jax.Array

    def _tally(self, real_rows: RealRows) -> Tally:
        return Tally(self.sums, lambda sums: sums)


class Probe:
    """Runs one phase on these devices, with a microbatch of `rows` rows in `slots` slots."""

    def __init__(
        self, subject: Subject, phase: Phase, devices: Sequence[Any], precision: str, rows: int, slots: int
    ) -> None:
        self.slots = slots
        # Only "pmap" shows a device its own rows alone, so it exposes all that the other strategies would.
        strategy = "pmap" if len(devices) > 1 else "sharded"
        subject = subject.up_to_gradients(strategy=strategy, batch_size=rows, precision=precision)
        self._subject, self._phase, self._rows = subject, phase, rows
        self._placement = subject.options.placement(devices)
        self._forward, self._state = Forward(subject.description, self._placement), subject.state(self._placement)
        self._places: list[tuple[str, tuple[int, ...]]] = []
        tapped = replace(phase, loss=self._tapped_loss)
        self._step = jax.jit(lambda state, batch: gradients_of(self._forward, tapped, state, batch, phase.call))

    @property
    def is_coarse(self) -> bool:
        """Whether the model computes in a narrower type than it was asked to."""
        with self._forward.precision.scope(), self._forward.precision.products():
            program = self._step.lower(self._state, self._batch(np.arange(self._rows))).as_text()
        narrow_product = self._forward.precision.name == "float64" and re.search(_FLOAT32_PRODUCT, program)
        return bool(narrow_product or re.search(r"[x<]b?f16>", program))

    def go_to(self, step: int) -> None:
        self._state = replace(self._state, step=self._placement.replicate(np.int32(step)))

    def observe(self, real: np.ndarray, filling: np.ndarray | None = None) -> Observation:
        """Runs the `real` rows in this order. Padding repeats `filling`, by default the last real row."""
        with self._forward.precision.scope(), self._forward.precision.products():
            (_, gradients, totals), stats = self._step(self._state, self._batch(real, filling))
        check_faults(totals)
        layers: dict[Place, Reading] = {}
        results: dict[Place, Reading] = {}
        for entry, sums in unpack(totals):
            if entry.name == _TAPS:
                layers = self._layers(sums[np.argsort(real)])
            else:
                results |= _readings(f"the {'loss term' if entry.is_term else 'metric'} {entry.name!r}", sums)
        for name, stat in stats.items():
            results |= _readings(f"the statistic {name!r}", stat)
        largest = max((_size(gradient) for gradient in gradients.values()), default=0)
        floor = max(_SHARE_OF_LARGEST_GRADIENT * largest, _SMALLEST_SIZE**2)
        for name, gradient in gradients.items():
            results |= _readings(f"the gradient of {name!r}", gradient, floor)
        return Observation(layers, results)

    def _batch(self, real: np.ndarray, filling: np.ndarray | None = None) -> Batch:
        rows = np.concatenate([real, np.resize(real[-1:] if filling is None else filling, self.slots - len(real))])
        batch = self._subject.batch(self._placement, rows, np.arange(self.slots) < len(real))
        return self._forward.reviewer.counted([self._phase.call], self._state, batch, len(real))

    def _tapped_loss(self, model: Any, batch: PyTree, ctx: Context) -> Any:
        self._places, digests, count = [], [], len(ctx.valid)

        def note(place: str, array: jax.Array) -> jax.Array:
            """Keeps two numbers for each row of a layer's array: a fixed projection, and the row's norm."""
            if jnp.issubdtype(array.dtype, jnp.number) and array.size > 0 and len(array) % count == 0:
                rows = jax.lax.stop_gradient(array).real.reshape(count, -1).astype(sum_type(array.real.dtype))
                rows = jnp.where(jnp.isfinite(rows), rows, 0)
                projection = (rows * jnp.sin(12.9898 * jnp.arange(1, rows.shape[1] + 1, dtype=rows.dtype))).sum(1)
                self._places.append((place, (len(array) // count, *array.shape[1:])))
                digests.append(jnp.stack([projection, jnp.linalg.norm(rows, axis=1)], 1))
            return array

        with watching(model, note):
            result, state = without_state(self._phase.loss(model, batch, ctx))
        terms, metrics = terms_and_metrics(result)
        if digests:
            # As a metric, each row's digests are added into its own place in the global batch.
            own_place = ctx.index[:, None, None, None] == jnp.arange(self._rows)[:, None, None]
            placed = jnp.where(own_place & spread(ctx.valid, 4), jnp.stack(digests, 1)[:, None], 0)
            metrics = {**metrics, _TAPS: _Added(placed.sum(0))}
        return (terms, metrics) if state is None else (terms, metrics, state)

    def _layers(self, digests: np.ndarray) -> dict[Place, Reading]:
        seen: Counter[Any] = Counter()
        layers = {}
        for (description, shape), digest in zip(self._places, digests.swapaxes(0, 1), strict=True):
            seen[description, shape] += 1
            layers[Place(description, (shape, seen[description, shape]))] = Reading(digest, _size(digest[:, 1]))
        return layers


def _size(values: Any) -> float:
    sizes = np.abs(np.asarray(values) * 1.0)
    return float(sizes.max(initial=0, where=np.isfinite(sizes)))


def _readings(description: str, tree: PyTree, floor: float = _SMALLEST_SIZE) -> dict[Place, Reading]:
    return {
        Place(description, number): Reading(np.asarray(leaf) * 1.0, max(_size(leaf), floor))
        for number, leaf in enumerate(jax.tree.leaves(tree))
    }
