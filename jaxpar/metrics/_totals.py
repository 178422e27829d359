"""All of a step's sums, packed into vectors so that a step returns a few buffers however many metrics it has."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpar._errors import InputError
from jaxpar._trees import PyTree
from jaxpar.metrics._kinds import Tally, divide


@dataclass(frozen=True)
class _Entry:
    """Where one metric's sums lie. Each of its `leaves` says: among the counts or not, the offset, and the shape."""

    name: str
    is_term: bool
    structure: Any
    leaves: tuple[tuple[bool, int, tuple[int, ...]], ...]
    finish: Callable[[Any], Any] = field(compare=False)
    phase: str | None = None
    is_reading: bool = False

    def named(self, name: str) -> str:
        return name if self.phase is None else f"{self.phase}/{name}"


@dataclass(frozen=True)
class _Index:
    """The layout of a step's two vectors, one of floats and one of counts.

    The counts start with the examples, the skipped steps and the bad inputs of each of the `faults`.

    Attributes:
        estimated: The start and the length of each run of counts that may wrap, in the order of their estimates.
    """

    entries: tuple[_Entry, ...]
    faults: tuple[tuple[str, str], ...]
    training: bool
    estimated: tuple[tuple[int, int], ...] = field(default=(), compare=False)


_EXAMPLES, _SKIPPED, _FAULTS = range(3)
_FEW_SUMS = 1 << 16


@jax.tree_util.register_pytree_node_class
class Totals(Mapping[str, float]):
    """The metrics of one or more steps: `"loss"`, each term and metric, `"examples"`, and in training `"skipped"`.

    It reads like a dict of floats. Reading a value waits for the step; holding the object doesn't.
    `a + b` and `sum(...)` merge steps exactly, in 64 bits on the host.
    """

    def __init__(self, index: _Index, floats: Any, counts: Any, estimates: Any = None, norms: Any = None) -> None:
        """`estimates` (see `Tally`) and the gradients' `norms` exist only in the totals of a single step."""
        self._index, self._floats, self._counts, self._estimates, self._norms = index, floats, counts, estimates, norms

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[_Index, Any]]:
        return (self._floats, self._counts, self._estimates, self._norms), (self._index, self._index.estimated)

    @classmethod
    def tree_unflatten(cls, static: tuple[_Index, Any], vectors: tuple[Any, ...]) -> "Totals":
        return cls(static[0], *vectors)

    def __add__(self, other: "Totals") -> "Totals":
        if not isinstance(other, Totals):
            return NotImplemented
        return add_into(add_into(None, self), other)

    def __radd__(self, other: object) -> "Totals":
        return self if other is None or other == 0 else NotImplemented

    def __getitem__(self, name: str) -> float:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return "Totals(<traced>)" if isinstance(self._floats, jax.core.Tracer) else f"Totals({self._values})"

    @cached_property
    def _vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """The floats and the counts on the host. Short vectors are widened to 64 bits, which makes adding quicker."""
        floats, counts = np.asarray(self._floats), np.asarray(self._counts)
        if floats.size + counts.size <= _FEW_SUMS:
            floats, counts = floats.astype(np.float64), counts.astype(np.int64)
        if self._estimates is not None:
            counts = counts.astype(np.int64)
            places = np.concatenate([np.arange(start, start + size) for start, size in self._index.estimated])
            turns = np.round((np.asarray(self._estimates, np.float64) - counts[..., places]) / 2**32)
            counts[..., places] += turns.astype(np.int64) << 32
        return floats, counts

    @cached_property
    def _values(self) -> dict[str, float]:
        check_faults(self)
        counts = self._vectors[1]
        examples = int(counts[_EXAMPLES])
        values = {"loss": 0.0 if examples else math.nan}
        for entry in self._index.entries:
            result = entry.finish(_sums_of(self, entry))
            if entry.is_term:
                for name in dict.fromkeys(("loss", entry.named("loss"))):
                    values[name] = values.get(name, 0.0 if examples else math.nan) + result
            if entry.name != "loss":
                for name, number in _named_numbers(entry.named(entry.name), result):
                    if name in values:
                        raise InputError(f"Two of the loss's results are both named {name!r}. Rename one of them.")
                    values[name] = number
        values["examples"] = float(examples)
        if self._index.training:
            values["skipped"] = float(counts[_SKIPPED])
        return values


def _on_host(index: _Index, floats: np.ndarray, counts: np.ndarray, norms: Any = None) -> Totals:
    totals = Totals(index, floats, counts, None, norms)
    totals._vectors = floats, counts
    return totals


def add_into(total: Totals | None, step: Totals) -> Totals:
    """Like `total + step`, in place: a confusion matrix may have millions of cells. Start with None."""
    floats, counts = step._vectors
    if total is None:
        return _on_host(step._index, floats.astype(np.float64), counts.astype(np.int64))
    if total._index is not step._index and total._index != step._index:
        raise InputError("These steps give metrics of different names or shapes, so they can't be added.")
    total._floats += floats
    total._counts += counts
    vars(total).pop("_values", None)
    return total


def _named_numbers(name: str, result: Any) -> Iterator[tuple[str, float]]:
    if isinstance(result, Mapping):
        for key, value in result.items():
            yield from _named_numbers(name if key == "" else f"{name}/{key}", value)
    elif isinstance(result, np.ndarray) and result.ndim == 1 and result.dtype.kind in "biuf":
        yield from ((f"{name}/{place}", number) for place, number in enumerate(result.astype(float).tolist()))
    elif isinstance(result, list | tuple) or np.ndim(result):
        yield from _named_numbers(name, dict(enumerate(result)))
    else:
        yield name, float(result)


def pack(terms: Mapping[str, Tally], metrics: Mapping[str, Tally], examples: jax.Array, *, training: bool) -> Totals:
    """In traced code, lays one device's sums end to end."""
    tallies = {**terms, **metrics}
    faults = {(name, text): count for name, tally in tallies.items() for text, count in (tally.faults or {}).items()}
    counts = [jnp.asarray(count, jnp.int32).reshape(1) for count in (examples, 0, *faults.values())]
    floats = [jnp.zeros(0, jnp.float32)]
    entries, estimated, estimates = [], [], []
    for name, tally in tallies.items():
        leaves, structure = jax.tree.flatten(jax.lax.stop_gradient(tally.sums))
        places = []
        for leaf, estimate in itertools.zip_longest(leaves, jax.tree.leaves(jax.lax.stop_gradient(tally.estimates))):
            counted = not jnp.issubdtype(leaf.dtype, jnp.floating)
            vector = counts if counted else floats
            places.append((counted, sum(map(len, vector)), leaf.shape))
            vector.append(leaf.reshape(-1))
            if counted and estimate is not None:
                estimated.append((places[-1][1], leaf.size))
                estimates.append(estimate.reshape(-1))
        entries.append(_Entry(name, name in terms, structure, tuple(places), tally.finish))
    index = _Index(tuple(entries), tuple(faults), training, tuple(estimated))
    return Totals(index, jnp.concatenate(floats), jnp.concatenate(counts), _joined(estimates))


def with_fault(totals: Totals, name: str, text: str, count: jax.Array) -> Totals:
    """In traced code, adds a count of bad inputs to one phase's totals. The metrics' counts move one place on."""
    old = totals._index
    entries = tuple(
        replace(entry, leaves=tuple((counted, start + counted, shape) for counted, start, shape in entry.leaves))
        for entry in old.entries
    )
    estimated = tuple((start + 1, size) for start, size in old.estimated)
    counts = jnp.insert(totals._counts, _FAULTS + len(old.faults), count.astype(jnp.int32))
    index = _Index(entries, (*old.faults, (name, text)), old.training, estimated)
    return Totals(index, totals._floats, counts, totals._estimates)


def _joined(vectors: list[jax.Array]) -> jax.Array | None:
    return jnp.concatenate(vectors) if vectors else None


def of_phases(parts: Mapping[str | None, Totals]) -> Totals:
    """In traced code, lays the totals of one batch's phases end to end, each under its name."""
    if None in parts:
        return parts[None]
    first = next(iter(parts.values()))
    heads = [first._counts[:_FAULTS]]
    floats: list[jax.Array] = []
    counts: list[jax.Array] = []
    entries: list[_Entry] = []
    estimated: list[tuple[int, int]] = []
    faults = [(f"{phase}/{name}", text) for phase, part in parts.items() for name, text in part._index.faults]
    for phase, part in parts.items():
        own = _FAULTS + len(part._index.faults)
        earlier_floats, earlier_counts = (sum(vector.size for vector in each) for each in (floats, counts))
        shifts = {False: earlier_floats, True: _FAULTS + len(faults) + earlier_counts - own}
        for entry in part._index.entries:
            leaves = tuple((counted, start + shifts[counted], shape) for counted, start, shape in entry.leaves)
            entries.append(replace(entry, leaves=leaves, phase=phase))
        estimated += [(start + shifts[True], size) for start, size in part._index.estimated]
        heads.append(part._counts[_FAULTS:own])
        floats.append(part._floats)
        counts.append(part._counts[own:])
    index = _Index(tuple(entries), tuple(faults), first._index.training, tuple(estimated))
    estimates = _joined([part._estimates for part in parts.values() if part._estimates is not None])
    return Totals(index, jnp.concatenate(floats), jnp.concatenate([*heads, *counts]), estimates)


def unpack(totals: Totals) -> Iterator[tuple[_Entry, PyTree]]:
    """On the host, each term and metric with its unfinished sums."""
    return ((entry, _sums_of(totals, entry)) for entry in totals._index.entries)


def _sums_of(totals: Totals, entry: _Entry) -> PyTree:
    """Copies in 64 bits, which a `finish` is free to change."""
    leaves = [
        totals._vectors[counted][start : start + math.prod(shape)].reshape(shape).astype("i8" if counted else "f8")
        for counted, start, shape in entry.leaves
    ]
    return jax.tree.unflatten(entry.structure, leaves)


def unless_skipped(totals: Totals, applied: jax.Array, norms: jax.Array) -> Totals:
    """In traced code, leaves a skipped step out of every mean. Its faults stay, since they may be the cause."""
    place = jnp.arange(len(totals._counts))
    is_fault = (place >= _FAULTS) & (place < _FAULTS + len(totals._index.faults))
    counts = jnp.where(applied | is_fault, totals._counts, (place == _SKIPPED).astype(jnp.int32))
    rest = jax.tree.map(lambda vector: jnp.where(applied, vector, 0), (totals._floats, totals._estimates, norms))
    return Totals(totals._index, rest[0], counts, *rest[1:])


def by_step(totals: Totals) -> list[Totals]:
    """Cuts the totals of steps that the devices ran in one call into those of each step."""
    steps = map(np.atleast_2d, (*totals._vectors, np.asarray(totals._norms)))
    return [_on_host(totals._index, floats, counts, norms) for floats, counts, norms in zip(*steps, strict=True)]


def gradient_norms(step: Totals) -> dict[str, float]:
    """The norm of each phase's gradient in one train step, before any clipping; NaN if the step was skipped."""
    names = dict.fromkeys(entry.named("grad_norm") for entry in step._index.entries if entry.is_term)
    return dict(zip(names, [math.nan] * len(names) if skipped_steps(step) else step._norms.tolist(), strict=True))


def skipped_steps(totals: Totals) -> int:
    return int(totals._vectors[1][_SKIPPED])


def check_faults(totals: Totals) -> None:
    for (name, text), count in zip(totals._index.faults, totals._vectors[1][_FAULTS:], strict=False):
        if count:
            raise InputError(f"The metric {name!r} met {count} {text}")


def to_vectors(totals: Totals) -> list[np.ndarray]:
    """The floats and the counts, to store. They are no copies, so `add_into` goes on changing them."""
    return list(totals._vectors)


def from_vectors(stored: PyTree, like: Totals) -> Totals | None:
    """Stored sums, laid out like `like`; None if the metrics have changed since."""
    floats, counts = np.array(stored[0], np.float64), np.array(stored[1], np.int64)
    missing = len(like._vectors[0]) - len(floats)
    # A stored run may lack some readings. They come last, and records take them from the latest step anyway.
    if len(counts) != len(like._vectors[1]) or missing not in range(0, 2 * len(readings(like)) + 1, 2):
        return None
    return _on_host(like._index, np.pad(floats, (0, missing)), counts)


def with_reading(totals: Totals, name: str, value: jax.Array, phase: str | None = None) -> Totals:
    """In traced code, adds a reading: a number of the step as a whole, such as its rate. Merging averages it."""
    start = len(totals._floats)
    leaves = (False, start, ()), (False, start + 1, ())
    entry = _Entry(name, False, jax.tree.structure((0, 0)), leaves, divide, phase, is_reading=True)
    floats = jnp.concatenate([totals._floats, jnp.array([value, 1], totals._floats.dtype)])
    index = replace(totals._index, entries=(*totals._index.entries, entry))
    return Totals(index, floats, totals._counts, totals._estimates, totals._norms)


def readings(totals: Totals) -> dict[str, float]:
    entries = (entry for entry in totals._index.entries if entry.is_reading)
    return {entry.named(entry.name): divide(_sums_of(totals, entry)) for entry in entries}
