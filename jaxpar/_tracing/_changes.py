"""Where two traces of one function differ. It shows what Python itself did with `len(x)`, or with a random number."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxpar._tracing._facts import frames_of
from jaxpar.parallel import VOUCHED, bare, blocks_of, constants_of, pruned

_LAYOUT = ("broadcast_in_dim", "reshape", "squeeze", "transpose")  # Sizes decide how many of these JAX needs.


class Changes(NamedTuple):
    """
    Attributes:
        constants: The `id` of each literal or constant of the first trace that has another value in the second.
        frames: Of the first difference of any kind; None if there is none.
        parting: Those of the equation from which the traces go different ways, if they do.
    """

    constants: set[int]
    frames: list[tuple[str, int | None]] | None
    parting: list[tuple[str, int | None]] | None


class _Step(NamedTuple):
    """An equation after the blocks around it, or the end of a block, with the constants that it reads."""

    name: str
    path: tuple[Any, ...]
    constants: list[tuple[Any, Any]]


def is_vouched_for(equation: Any) -> bool:
    return any(scope.name == VOUCHED for scope in equation.source_info.name_stack.stack)


def changes(one: Any, other: Any, rows: int) -> Changes:
    """Only what leads to the outputs counts. Sizes that hold the `rows` of the first trace may differ."""
    constants, first = set[int](), None
    for own, theirs in zip(*(_steps(pruned(each), (), constants_of(each)) for each in (one, other)), strict=False):
        if own.name != theirs.name or len(own.constants) != len(theirs.constants):
            parting = frames_of(own.path or theirs.path)
            return Changes(constants, parting if first is None else frames_of(first), parting)
        pairs = zip(own.constants, theirs.constants, strict=True)
        differing = {id(atom) for (atom, value), (_, other_value) in pairs if not _are_alike(value, other_value)}
        settings = zip(_settings(own), _settings(theirs), strict=False)
        if differing or any(a != b and (a % rows or not a) for a, b in settings):
            constants, first = constants | differing, own.path if first is None else first
    return Changes(constants, None if first is None else frames_of(first), None)


def _settings(step: _Step) -> list[int]:
    """The integers among an equation's parameters, such as where a slice starts."""
    return [x for x in jax.tree.leaves(list(step.path[-1].params.values())) if type(x) is int] if step.name else []


def _steps(jaxpr: Any, around: tuple[Any, ...], known: dict[Any, Any]) -> Iterator[_Step]:
    def constants(atoms: Any) -> list[tuple[Any, Any]]:
        values = ((x, x.val if isinstance(x, core.Literal) else known.get(x)) for x in atoms)
        return [(x, value) for x, value in values if value is not None]

    for equation in jaxpr.eqns:
        step = _Step(equation.primitive.name, (*around, equation), constants(equation.invars))
        if equation.outvars and not is_vouched_for(equation) and (step.constants or step.name not in _LAYOUT):
            yield step
            for inner in blocks_of(equation):
                yield from _steps(bare(inner), step.path, constants_of(inner))
    yield _Step("", around, constants(jaxpr.outvars))


def _are_alike(one: Any, other: Any) -> bool:
    if one is other or isinstance(one, jax.core.Tracer) or isinstance(other, jax.core.Tracer):
        return True
    if jax.dtypes.issubdtype(getattr(one, "dtype", np.int32), jax.dtypes.prng_key):
        one, other = jax.random.key_data(one), jax.random.key_data(other)
    one, other = np.asarray(one), np.asarray(other)
    if one.shape != other.shape:  # It has an axis of rows, and `Operations.constant` looks along that.
        one, other = one.ravel()[:1], other.ravel()[:1]
    return one.tobytes() == other.tobytes()
