"""One abstract trace of a user's function with another number of rows, and all that it shows.

It tells the real trace which axis is the batch, and it finds what would go wrong without a word. It compiles nothing.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxpar._tracing._facts import Fact, Trait, merged
from jaxpar._tracing._flow import COMBINED, STATISTIC, Flow
from jaxpar._tracing._sites import KnownSites, Recorder, Site
from jaxpar._trees import PyTree, named_leaves
from jaxpar.parallel._batch import Batch, layout_of
from jaxpar.parallel._layout import Layout
from jaxpar.parallel._rows import Rows
from jaxpar.steps._context import Context, StepContext
from jaxpar.steps._model import Weights
from jaxpar.steps._state import TrainState

_PRIMES = (613, 617, 619, 631, 641, 643, 647, 653)

Traced = Callable[..., tuple[PyTree, Weights]]
"""Of the state, the batch, `sites` and the class of `context`."""


@dataclass(frozen=True)
class Survey:
    """
    Attributes:
        failure: Why the function can't be traced with another number of rows. Nothing else is known then.
        rows, gathered_rows: The local rows that it was traced with; the gathered ones there, and in the real trace.
        results: What the function returns, all together.
        written: Each weight that the function changes.
        dropped: The statistics whose updates don't reach the model.
        batch_statistics: Those that a stock batch norm updates.
    """

    failure: str | None = None
    sites: list[Site] = field(default_factory=list)
    rows: int = _PRIMES[0]
    gathered_rows: tuple[int, int] = (1, 1)
    results: Fact = field(default_factory=Fact)
    written: dict[str, Fact] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    batch_statistics: frozenset[str] = frozenset()

    def known_sites(self) -> KnownSites:
        return KnownSites(self.sites, self.rows, self.gathered_rows)

    def reads(self, name: str) -> bool:
        """Whether anything that a step keeps depends on this field of the batch."""
        return self.failure is not None or name in merged([self.results, *self.written.values()]).fields


class _SurveyContext(Context):
    """Marks what crosses devices, in place of computing it."""

    def __init__(self, step: StepContext, rows: Rows, keys: jax.Array, gathered_rows: int) -> None:
        vars(self).update(vars(step))
        self.valid, self.keys, self._rows, self._gathered_rows = rows.valid, keys, rows, gathered_rows
        self.index, self._trace = rows.valid.astype(jnp.int32), None

    def _own_sum(self, x: jax.Array, what: str) -> tuple[jax.Array, jax.Array]:
        like = jax.eval_shape(lambda x: self._sum_rows(x, True), x)
        return self._combined(x, what).astype(like.dtype), jnp.ones((), jnp.int32)

    def _gathered(self, x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(self._combined(x, "gather"), (self._gathered_rows, *x.shape[1:]))

    def _combined(self, x: jax.Array, what: str) -> jax.Array:
        return checkpoint_name(self._rows.locate(x, f"The input of ctx.{what}").marked[0], COMBINED)


def _unused_primes(state: TrainState, batch: Batch) -> list[int]:
    sizes = {size for leaf in jax.tree.leaves(state.weights) for size in leaf.shape}
    sizes |= {size for leaf in jax.tree.leaves(batch) for size in leaf.shape[1:]}
    return sorted(_PRIMES, key=lambda prime: any(size and size % prime == 0 for size in sizes))


def shapes_for_survey(state: TrainState, batch: Batch) -> tuple[TrainState, Batch]:
    """All that a survey depends on: the same for any number of devices."""

    def like(leaf: Any, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True))

    rows = _unused_primes(state, batch)[0]
    batch = jax.tree.map(lambda leaf: like(leaf, (rows, *leaf.shape[1:])), batch)
    state = jax.tree.map(lambda leaf: like(leaf, leaf.shape), dataclasses.replace(state, opt_state=None))
    return state, dataclasses.replace(batch, _layout=Layout(layout_of(batch).microbatch_size, 1, 1))


def survey(traced: Traced, state: TrainState, batch: Batch) -> Survey:
    """`traced` gives the function's results, and the weights as it left them."""
    # `ctx.gather` promises a number of rows, so a loss may count on it; but a prime shows better where they are.
    for gathered_rows in (_unused_primes(state, batch)[1], layout_of(batch).batch_size):
        recorder = Recorder(batch._marks.shape[0], gathered_rows)
        trace = jax.make_jaxpr(functools.partial(traced, sites=recorder, context=_SurveyContext), return_shape=True)
        try:
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):  # Not that of a "pmap" around it.
                jaxpr, outputs = trace(state, dataclasses.replace(batch, _layout=Layout(gathered_rows, 1, 1)))
        except Exception as error:  # If the number of rows isn't at fault, the real trace raises it with real shapes.
            failure = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        else:
            return _read(jaxpr, outputs, recorder, state, batch)
    return Survey(failure=failure)


def _read(jaxpr: Any, outputs: PyTree, recorder: Recorder, state: TrainState, batch: Batch) -> Survey:
    inputs, flow = jax.tree.leaves(_first_facts(state, batch), is_leaf=_is_fact), Flow(recorder.rows)

    @functools.cache
    def gathered_flow() -> Flow:
        (other := Flow(recorder.gathered_rows)).through(jaxpr, inputs)
        return other

    facts = flow.through(jaxpr, inputs)
    results, after = jax.tree.unflatten(jax.tree.structure(outputs), facts)
    written = {name: fact for name, fact in after.items() if name in state.weights and fact.copy_of != name}
    normed = frozenset(weight for marker, weight in flow.copied.items() if marker.startswith(STATISTIC))
    return Survey(
        sites=recorder.resolved(flow, gathered_flow),
        rows=recorder.rows,
        gathered_rows=(recorder.gathered_rows, layout_of(batch).batch_size),
        results=merged(jax.tree.leaves(results, is_leaf=_is_fact)),
        written=written,
        dropped=[name for name in state.stats if name not in after or (name in normed and name not in written)],
        batch_statistics=normed,
    )


def _is_fact(node: object) -> bool:
    return isinstance(node, Fact)


def _first_facts(state: TrainState, batch: Batch) -> tuple[TrainState, Batch]:
    fields = [Fact(Trait.LOCAL, frozenset([name])) for name in named_leaves(batch.data)]
    data = jax.tree.unflatten(jax.tree.structure(batch.data), fields)
    weights = {name: Fact(copy_of=name) for name in state.weights}
    state = jax.tree.map(lambda _: Fact(), state).with_weights(weights)
    return state, dataclasses.replace(batch, data=data, _marks=Fact(Trait.LOCAL))
