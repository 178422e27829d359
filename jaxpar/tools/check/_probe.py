"""The real train step up to its gradients, with the layers tapped, run on any arrangement of rows."""

import dataclasses
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpar._trees import PyTree
from jaxpar.metrics import Metric, RealRows, Tally, check_faults, unpack
from jaxpar.nn import watching, without_state
from jaxpar.parallel import Batch, spread
from jaxpar.steps import Context, Forward, Gradients, Phase, terms_and_metrics
from jaxpar.tools.check._digests import Digests
from jaxpar.tools.check._subject import Subject

_FLOAT32_PRODUCT = r"stablehlo\.(dot_general|convolution).*-> tensor<\S*f32>"
_TAPS = "jaxpar.check"
# What is mathematically zero, like the gradient of a bias before a batch norm, is all rounding. It needs a yardstick.
_SMALLEST_SIZE = 1e-3
_SHARE_OF_LARGEST_GRADIENT = 1e-2


class Place(NamedTuple):
    description: str
    identity: Any = None


class Reading(NamedTuple):
    """`values`, and the `size` that a difference in them is measured against."""

    values: np.ndarray
    size: float


@dataclass(frozen=True)
class Observation:
    """In the order of computation. Only `results` decide; a layer's array may not have rows at all."""

    layers: dict[Place, Reading]
    results: dict[Place, Reading]


@dataclass(frozen=True)
class _Added(Metric):
    """Sums over this device's real rows. Which arrays are tapped depends on sizes, so no survey could find its rows."""

    sums: jax.Array

    def _tally(self, real_rows: RealRows) -> Tally:
        return Tally(self.sums, lambda sums: sums)


class Probe:
    """A microbatch of `rows` rows in `slots` slots, on these devices."""

    def __init__(
        self, subject: Subject, phase: Phase, devices: Sequence[Any], precision: str, rows: int, slots: int
    ) -> None:
        self.slots = slots
        # Only "pmap" shows a device its own rows alone, so it exposes all that the other strategies would.
        strategy = "pmap" if len(devices) > 1 else "sharded"
        subject = subject.up_to_gradients(strategy=strategy, batch_size=rows, precision=precision)
        self._subject, self._phase, self._rows, self._placement = (
            subject,
            phase,
            rows,
            subject.options.placement(devices),
        )
        self._forward, self._state = Forward(subject.description, self._placement), subject.state(self._placement)
        self._places: list[Any] = []
        self._call = Gradients(self._forward, phase).call
        gradients = Gradients(self._forward, dataclasses.replace(phase, loss=self._tapped_loss), self._call)
        self._step = jax.jit(lambda state, batch: gradients(state, batch))

    @property
    def is_coarse(self) -> bool:
        """Whether the model computes in a narrower type than it was asked to."""
        with self._forward.precision.scope(), self._forward.precision.products():
            program = self._step.lower(self._state, self._batch(np.arange(self._rows))).as_text()
        narrow_product = self._forward.precision.name == "float64" and re.search(_FLOAT32_PRODUCT, program)
        return bool(narrow_product or re.search(r"[x<]b?f16>", program))

    def go_to(self, step: int) -> None:
        self._state = dataclasses.replace(self._state, step=self._placement.replicate(np.int32(step)))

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
        return self._forward.reviewer.counted([self._call], self._state, batch, len(real))

    def _tapped_loss(self, model: Any, batch: PyTree, ctx: Context) -> Any:
        digests = Digests(len(ctx.valid))
        with watching(model, digests.note):
            result, state = without_state(self._phase.loss(model, batch, ctx))
        terms, metrics = terms_and_metrics(result)
        self._places = digests.places
        if digests.numbers:
            # As a metric, each row's digests are added into its own place in the global batch.
            own_place = ctx.index[:, None, None, None] == jnp.arange(self._rows)[:, None, None]
            placed = jnp.where(own_place & spread(ctx.valid, 4), jnp.stack(digests.numbers, 1)[:, None], 0)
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
