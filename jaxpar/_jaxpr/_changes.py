"""Compares traces of a function. A difference shows what Python itself did with `len(x)`, or with a random number."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxpar._jaxpr._facts import is_vouched_for
from jaxpar._jaxpr.programs import (
    Equation,
    Frames,
    Path,
    Program,
    bare,
    blocks_of,
    constants_of,
    evaluate,
    frames_of,
    primitive_of,
    pruned,
    walk,
)
from jaxpar.storage import digest

_LAYOUT = ("broadcast_in_dim", "reshape", "squeeze", "transpose")  # Sizes decide how many of these JAX needs.


class Changes(NamedTuple):
    """How a second trace differs from a first.

    Attributes:
        constants: The `id` of each literal or constant of the first trace that has another value in the second.
        frames: The calls that led to the first difference of any kind, or None if there is none.
        parting: The calls that led to the equation from which the traces go different ways, if they do.
    """

    constants: set[int]
    frames: Frames | None
    parting: Frames | None


class _Step(NamedTuple):
    """An equation, with the constants that it reads or that its blocks return. The last step is the program's end."""

    name: str
    path: Path
    constants: list[tuple[Any, Any]]


Outline = list[_Step]


def outline(program: Program) -> Outline:
    """Lists what leads to the program's results, in the form that `changes` compares."""
    known, steps = constants_of(program), []

    def constants(atoms: Sequence[Any]) -> list[tuple[Any, Any]]:
        return [
            (x, x.val if isinstance(x, core.Literal) else known[x])
            for x in atoms
            if isinstance(x, core.Literal) or x in known
        ]

    jaxpr = pruned(program)
    for path in walk(jaxpr.eqns, lambda equation: equation.outvars and not is_vouched_for(equation)):
        blocks = blocks_of(path[-1])
        known.update(pair for block in blocks for pair in constants_of(block).items())
        atoms = [*path[-1].invars, *(result for block in blocks for result in bare(block).outvars)]
        steps.append(_Step(primitive_of(path[-1]), path, constants(atoms)))
    return [
        *(step for step in steps if step.constants or step.name not in _LAYOUT),
        _Step("", (), constants(jaxpr.outvars)),
    ]


def changes(one: Outline, other: Outline, rows: int) -> Changes:
    """Sizes that are multiples of the first trace's number of `rows` may differ."""
    constants, first = set[int](), None
    for own, theirs in zip(one, other, strict=False):
        if (own.name, len(own.path), len(own.constants)) != (theirs.name, len(theirs.path), len(theirs.constants)):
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


def _are_alike(one: Any, other: Any) -> bool:
    if one is other or isinstance(one, jax.core.Tracer) or isinstance(other, jax.core.Tracer):
        return True
    if _is_key(one):
        one, other = jax.random.key_data(one), jax.random.key_data(other)
    one, other = np.asarray(one), np.asarray(other)
    if one.shape != other.shape:  # It has an axis of rows, and `Operations.constant` looks along that.
        one, other = one.ravel()[:1], other.ravel()[:1]
    return one.tobytes() == other.tobytes()


def _is_key(constant: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(constant, "dtype", np.int32), jax.dtypes.prng_key)


def output_digests(program: Program, inputs: Sequence[str]) -> list[str]:
    """Digests how each result is computed from the named `inputs`. Names in the code and unused code don't count."""

    def rule(equation: Equation, given: list[str]) -> list[str]:
        numbers = [x for x in jax.tree.leaves(dict(equation.params)) if isinstance(x, int | float | np.dtype)]
        blocks = [output_digests(x, list(map(str, range(len(bare(x).invars))))) for x in blocks_of(equation)]
        whole = digest(repr((primitive_of(equation), numbers, blocks, given)), 16)
        return [f"{whole}.{number}" for number in range(len(equation.outvars))]

    return evaluate(program, inputs, rule, lambda _, constant: _shown(constant))


def _shown(constant: Any) -> str:
    """Rounds, since another machine may compute a table's last bits differently. A large array shows only its shape."""
    is_at_hand = not isinstance(constant, jax.core.Tracer) and getattr(constant, "is_fully_addressable", True)
    if not is_at_hand or np.size(constant) > 1 << 16 or _is_key(constant):
        return str(np.shape(constant))
    return " ".join(f"{x:.5g}" for x in np.asarray(constant).ravel()[:1024].tolist())
