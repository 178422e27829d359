"""Abstract traces of a user's function with other numbers of rows, and all that they show. Nothing is compiled.

A survey tells the real trace which axis is the batch, and whether a row's result depends on the rest of the batch.
It also refuses random numbers that Python draws while JAX traces, since every step would get the same ones.
"""

import contextlib
import dataclasses
import functools
import inspect
import pickle
import random
import re
import threading
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxpar import _jaxpr
from jaxpar._errors import InputError, users_line
from jaxpar._jaxpr import (
    NARROW,
    Crossing,
    Fact,
    Flow,
    Frames,
    Kind,
    Marker,
    Origin,
    Trait,
    Weighed,
    changes,
    frames_of,
    marked,
    merged,
    programs,
)
from jaxpar._trees import named_leaves
from jaxpar.parallel import Batch, Layout, Role, Rows, Sites, layout_of
from jaxpar.steps._context import Context, StepContext
from jaxpar.steps._description import TrainState
from jaxpar.steps._model import Weights
from jaxpar.steps._sites import KnownSites, Recorder, Site

Result = TypeVar("Result")
_PRIMES = (613, 617, 619, 631, 641, 643, 647, 653)

Traced = Callable[[TrainState, Batch, Sites], Weights]
"""Calls the user's function, and returns the weights that a step would keep."""


def frozen_draw(line: str) -> InputError:
    return InputError(
        f"The code at {line} uses a value that changes whenever Python runs it, such as a number from np.random or "
        "random. JAX runs it once, so every step would get the same one. Draw with jax.random, from ctx.keys for each "
        "row or from ctx.key for the whole batch. In a PyTorch module, draw with torch, or turn that part off."
    )


def definition_of(fn: Callable[..., Any]) -> Frames:
    """The frame to name if no operation inside the user's function is to blame."""
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return [(code.co_filename, code.co_firstlineno)] if code else []


def without_draws(run: Callable[[], Result], fn: Callable[..., Any]) -> Result:
    """Calls `run`, which traces the user's `fn`. Refuses draws from a global generator, or one that `fn` names."""
    own = _generators_of(inspect.unwrap(fn))
    before, result = (_states(own), _states([random, np.random])), run()
    if _states(own) != before[0]:
        raise frozen_draw(users_line(definition_of(fn)))
    if _states([random, np.random]) != before[1]:
        with _noting_draws() as lines:  # It may have been a loader's thread.
            run()
        if lines:
            raise frozen_draw(lines[0])
    return result


def _generators_of(fn: Any) -> list[Any]:
    try:
        named = inspect.getclosurevars(fn)
    except (TypeError, ValueError):  # It is no plain function, or a variable of its closure isn't set yet.
        return []
    kinds = np.random.Generator, np.random.RandomState, random.Random
    return [x for x in (*named.nonlocals.values(), *named.globals.values()) if isinstance(x, kinds)]


def _states(generators: list[Any]) -> bytes:
    def state(generator: Any) -> Any:
        if hasattr(generator, "getstate"):
            return generator.getstate()
        return generator.get_state() if hasattr(generator, "get_state") else generator.bit_generator.state

    return pickle.dumps(list(map(state, generators)))


@contextlib.contextmanager
def _noting_draws() -> Iterator[list[str]]:
    """Lists the user's lines that draw from a global generator in this thread."""
    lines: list[str] = []
    thread = threading.current_thread()

    def noting(draw: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            lines.extend([users_line()] if threading.current_thread() is thread else [])
            return draw(*args, **kwargs)

        return noted

    with contextlib.ExitStack() as stack:
        for module in (random, np.random):
            for name, draw in list(vars(module).items()):
                is_draw = not name.endswith("state")  # PyTorch saves and restores the state around a trace.
                if is_draw and isinstance(getattr(draw, "__self__", None), random.Random | np.random.RandomState):
                    stack.enter_context(mock.patch.object(module, name, noting(draw)))
        yield lines


@dataclass(frozen=True)
class Survey:
    """What the traces show about one function.

    Attributes:
        error: Why the function can't be traced with this number of rows. Apart from `crossing`, nothing is known then.
        crossing: Where a result or a variable comes to depend on other rows. None proves that none does.
        unmasked: Where a result uses the rows of `ctx.gather` as if all were real.
        combined: Where a result comes to depend on the batch through `ctx`.
        rows, gathered_rows: The numbers of local and of gathered rows that it was traced with.
        fields: The batch's fields that a result or a kept weight depends on.
        written: Each weight that the function changes, apart from the statistics of stock batch norms.
        written_at: For each, the frames of the code that gave its new value.
        dropped: The statistics whose updates don't reach the model.
        has_inner_counts: Whether `ctx.sum` adds integers inside a scan, a `vmap` or the like.
        has_narrow_lookups: Whether it may index into an array of 16 bits.
        is_by_row: Whether each row's results depend on that row alone, and nothing is written. No batch norm that
            takes the batch's statistics passes.
        weigh: Estimates the memory and the FLOPs of its `rows`, given the names of the weights that learn.
        digests: Gives a digest of how each result and each kept weight is computed, by a label.
    """

    error: Exception | None = None
    crossing: Crossing | None = None
    unmasked: Crossing | None = None
    combined: Crossing | None = None
    sites: list[Site] = field(default_factory=list)
    rows: int = _PRIMES[0]
    gathered_rows: int = 1
    fields: frozenset[str] = frozenset()
    written: dict[str, Fact] = field(default_factory=dict)
    written_at: dict[str, Frames] = field(default_factory=dict)
    dropped: dict[str, Frames] = field(default_factory=dict)
    has_inner_counts: bool = False
    has_narrow_lookups: bool = True
    is_by_row: bool = False
    weigh: Callable[[Collection[str]], Weighed] | None = None
    digests: Callable[[], dict[str, str]] = dict

    def known_sites(self, gathered_rows: int) -> KnownSites:
        return KnownSites(self.sites, self.rows, (self.gathered_rows, gathered_rows))

    def reads(self, name: str) -> bool:
        return self.error is not None or name in self.fields


class SurveyContext(Context):
    """The `ctx` of an abstract trace. It marks what would cross devices, in place of computing it."""

    def __init__(self, step: StepContext, rows: Rows, keys: jax.Array, gathered_rows: int) -> None:
        super().__init__(step, rows, keys, gathered_rows)
        self.valid, self._gathered_rows = marked(rows.valid, Marker.VALID), gathered_rows

    @property
    def index(self) -> jax.Array:
        return marked(self._rows.valid.astype(jnp.int32), Marker.INDEX)

    def _own_sum(self, x: jax.Array, what: str) -> tuple[jax.Array, jax.Array]:
        like = jax.eval_shape(lambda x: self._sum_rows(x, True), x)
        return self._combined(x, what).astype(like.dtype), jnp.ones((), jnp.int32)

    def _check_inside(self, has_wrapped: jax.Array) -> None:
        assert isinstance(self._rows.sites, Recorder)
        self._rows.sites.has_inner_counts = True

    def _gathered(self, x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(self._combined(x, "gather"), (self._gathered_rows, *x.shape[1:]))

    def _combined(self, x: jax.Array, what: str) -> jax.Array:
        x = self._rows.locate(x, f"The input of ctx.{what}").marked
        with self._rows.sites.vouching():
            one = x[0]
        return marked(one, Marker(what))


def shapes_for_survey(state: TrainState, batch: Batch) -> tuple[TrainState, Batch]:
    """All that a survey depends on: the same for any number of devices."""

    def like(leaf: Any, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True))

    example = Batch(batch.data, batch._marks, dataclasses.replace(layout_of(batch), devices=1, lanes=None))
    state = jax.tree.map(lambda leaf: like(leaf, leaf.shape), dataclasses.replace(state, opt_state=None))
    return state, jax.tree.map(lambda leaf: like(leaf, (0, *leaf.shape[1:])), example)


def survey(fn: Callable[..., Any], traced: Traced, state: TrainState, batch: Batch, real_rows: int | None) -> Survey:
    """Surveys the user's `fn`, which `traced` calls. With `real_rows`, it proves nothing about other row counts."""
    layout, sizes = layout_of(batch), {size for x in jax.tree.leaves((state.weights, batch)) for size in x.shape}
    prime, other_prime, *_ = sorted(_PRIMES, key=lambda prime: any(size and size % prime == 0 for size in sizes))
    trace, rows = functools.partial(_Trace.of, traced, state, batch), real_rows or prime
    # `ctx.gather` promises a number of rows, so a loss may count on it; but a prime shows better where they are.
    for gathered_rows in (real_rows,) if real_rows else (other_prime, layout.microbatch_size):
        first = without_draws(functools.partial(trace, rows, gathered_rows), fn)
        if isinstance(first, _Trace):
            break
    if not isinstance(first, _Trace):
        return Survey(error=first, crossing=_failure(first))

    # Python's own use of `len(x)` shows as a difference: `% 2`, `< batch_size` and `== batch_size` in one of these.
    others = [] if real_rows else [trace(count, gathered_rows) for count in {2, max(layout.batch_size, 2)}]
    found = [changes(first.outline, each.outline, prime) for each in others if isinstance(each, _Trace)]
    same = trace(rows, gathered_rows) if real_rows or any(each.frames is not None for each in found) else None
    if isinstance(same, _Trace) and (frames := changes(first.outline, same.outline, prime).frames) is not None:
        raise frozen_draw(users_line([*frames, *definition_of(fn)]))

    def gathered_flow() -> Flow:
        fewer = trace(rows, 2) if gathered_rows == other_prime else None
        counts = changes(first.outline, fewer.outline, prime).constants if isinstance(fewer, _Trace) else ()
        return Flow(gathered_rows, counts, are_gathered=True)

    result = first.read(Flow(prime, {atom for each in found for atom in each.constants}), gathered_flow)
    partings = [Crossing(Kind.COUNT, each.parting) for each in found if each.parting is not None]
    failures = [_failure(each) for each in others if isinstance(each, Exception)]
    crossing = _first([result.crossing, *partings, *failures])
    return dataclasses.replace(result, crossing=crossing, is_by_row=result.is_by_row and not crossing)


def _failure(error: Exception) -> Crossing:
    frames = [(frame.filename, frame.lineno) for frame in reversed(traceback.extract_tb(error.__traceback__))]
    return Crossing(Kind.COUNT, frames, f" ({type(error).__name__}: {str(error).partition(chr(10))[0][:200]})")


@dataclass(frozen=True)
class _Trace:
    """One abstract trace. Its program returns the weights named in `kept`, and then the function's own results."""

    program: _jaxpr.Program
    recorder: Recorder
    kept: list[str]
    state: TrainState
    batch: Batch

    @classmethod
    def of(cls, traced: Traced, state: TrainState, batch: Batch, rows: int, gathered_rows: int) -> "_Trace | Exception":
        recorder, kept = Recorder(rows, gathered_rows), list[str]()
        batch = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), leaf.dtype), batch)
        batch = dataclasses.replace(batch, _layout=Layout(gathered_rows, 1, 1))

        def outputs(state: TrainState, batch: Batch) -> list[Any]:
            after = traced(state, batch, recorder)
            kept.extend(name for name in after if name in state.weights)
            return [*(after[name] for name in kept), *recorder.results]

        try:
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):  # Not that of a "pmap" around it.
                return cls(jax.make_jaxpr(outputs)(state, batch), recorder, kept, state, batch)
        except Exception as error:  # If the number of rows isn't at fault, the real trace raises it with real shapes.
            return error

    @functools.cached_property
    def outline(self) -> _jaxpr.Outline:
        return _jaxpr.outline(self.program)

    def digests(self) -> dict[str, str]:
        inputs = [re.sub(r"^0/(params|frozen|stats)/", "", name) for name in named_leaves((self.state, self.batch))]
        results = [site.what for site in self.recorder.sites if site.role is Role.RESULT]
        labels, digests = [*(f"The statistic {name!r}" for name in self.kept), *results], dict[str, str]()
        for label, digest in zip(labels, _jaxpr.output_digests(self.program, inputs), strict=True):
            digests[label] = digests.get(label, "") + digest
        return digests

    def weigh(self, learners: Collection[str]) -> Weighed:
        state = jax.tree.map(lambda _: Origin.NOTHING, self.state).with_weights(
            dict.fromkeys(learners, Origin.LEARNERS)
        )
        batch = jax.tree.map(lambda _: Origin.ROWS, self.batch)
        return Weighed(programs.pruned(self.program), jax.tree.leaves((state, batch)))

    def read(self, flow: Flow, new_gathered_flow: Callable[[], Flow]) -> Survey:
        inputs, recorder, gathered_outputs = self._first_facts(), self.recorder, list[Fact]()

        @functools.cache
        def gathered_flow() -> Flow:
            other = new_gathered_flow()
            gathered_outputs.extend(other.through(self.program, inputs))
            return other

        after = dict(zip(self.kept, flow.through(self.program, inputs), strict=False))
        recorder.resolve(flow, gathered_flow)
        normed = {weight: marker for marker, weight in flow.copied.items() if marker.startswith(Marker.STATISTIC)}
        changed = {name: fact for name, fact in after.items() if fact.copy_of != name}
        written = {name: fact for name, fact in changed.items() if name not in normed}
        makers = dict(zip(self.kept, programs.makers_of_results(self.program), strict=False))
        written_at = {name: makers[name] for name in written}
        # With no operation to blame, such a variable holds the local rows themselves.
        local = (Crossing(Kind.PLACE, written_at[name]) for name in written if Trait.LOCAL in written[name].traits)
        everything = merged([*(site.fact for site in recorder.sites), *changed.values()])
        results = [site for site in recorder.sites if site.role is Role.RESULT]
        use = Crossing(Kind.UNMASKED, frames_of(flow.paths[Marker.GATHERED])) if Marker.GATHERED in flow.paths else None
        if use and recorder.gathered_rows in _PRIMES:
            use = merged([*(fact for fact, _ in gathered_flow().marked.values()), *gathered_outputs]).crossing
        elif Trait.MASKED in everything.traits:  # Its size is fixed in the code, so its rows can't be followed.
            use = None
        return Survey(
            crossing=flow.misuse or everything.crossing or _first(local),
            unmasked=use and Crossing(Kind.UNMASKED, use.frames),
            combined=_first(site.fact.combined for site in results),
            sites=recorder.sites,
            rows=recorder.rows,
            gathered_rows=recorder.gathered_rows,
            fields=everything.fields,
            written=written,
            written_at=written_at,
            dropped={
                name: frames_of(flow.paths.get(normed.get(name, ""), []))
                for name in self.state.stats
                if name not in after or (name in normed and name not in changed)
            },
            has_inner_counts=recorder.has_inner_counts,
            has_narrow_lookups=any(dtype in NARROW for dtype in flow.table_types),
            is_by_row=not (
                changed or use or everything.combined or any(x.role is Role.INPUT and x.what for x in recorder.sites)
            ),
            weigh=self.weigh,
            digests=self.digests,
        )

    def _first_facts(self) -> list[Fact]:
        """The facts of the program's arguments, in their order."""
        weights = {name: Fact(copy_of=name) for name in self.state.weights}
        state = jax.tree.map(lambda _: Fact(), self.state).with_weights(weights)
        fields = [Fact(Trait.LOCAL, frozenset([name]), runs=(1,)) for name in named_leaves(self.batch.data)]
        facts = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, Fact))
        return [*facts, *fields, Fact(Trait.LOCAL, runs=(1,))]


def _first(crossings: Iterable[Crossing | None]) -> Crossing | None:
    return next(filter(None, crossings), None)
