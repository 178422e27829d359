"""The table of primitives that hold programs of their own, which are called *blocks* here.

A primitive that holds a program and isn't in the table is `Nest.UNKNOWN`. Code that meets one must assume the worst of
it, or refuse it.
"""

import enum
from collections.abc import Sequence
from typing import Any

import jax

from jaxpar._internals import high_level_operation, with_high_level_params

Program = Any  # A jaxpr, with or without its constants: JAX's versions differ in which of the two a primitive holds.
Equation = Any
Variable = Any


class Nest(enum.Enum):
    """How an equation runs its blocks."""

    CALL = enum.auto()  # Once, on its own arguments.
    REMAT = enum.auto()  # Like a call, and again in the backward pass.
    CUSTOM = enum.auto()  # Like a call, but its derivative or its `vmap` follows a rule that no trace shows.
    SHARD_MAP = enum.auto()  # Once on each device, on that device's part of its arguments.
    COND = enum.auto()  # The first argument picks one block, which gets the other arguments.
    SCAN = enum.auto()
    WHILE = enum.auto()
    SOLVE = enum.auto()  # A linear system, with the blocks that apply and invert its matrix.
    COMBINER = enum.auto()  # A reduction or a scatter, whose block only joins two numbers.
    UNKNOWN = enum.auto()


DIFFERENTIATED = frozenset({Nest.CALL, Nest.REMAT, Nest.COND, Nest.SCAN})
"""JAX takes a gradient through the blocks of these, so an edit for the backward pass must reach into them."""

_NESTS = {
    **dict.fromkeys(("jit", "call", "closed_call", "eval_jaxpr"), Nest.CALL),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "remat_opt", "composite"), Nest.CUSTOM),
    "remat2": Nest.REMAT,
    "shard_map": Nest.SHARD_MAP,
    "cond": Nest.COND,
    "scan": Nest.SCAN,
    "while": Nest.WHILE,
    "custom_linear_solve": Nest.SOLVE,
}
_COMBINERS = ("reduce", "scatter", "select_and")
# JAX is turning primitives into "high-level" objects. These two count as the primitives that they replace. Any other,
# such as the next `custom_vjp`, is `Nest.CUSTOM`, and its block is what JAX will expand it to.
_REPLACED = {"RematTraced": "remat2", "CheckpointName": "name"}


def bare(program: Program) -> Any:
    """The jaxpr without its constants' values."""
    return getattr(program, "jaxpr", program)


def primitive_of(equation: Equation) -> str:
    if (operation := high_level_operation(equation)) is None:
        return equation.primitive.name
    return _REPLACED.get(type(operation).__name__, type(operation).__name__)


def params_of(equation: Equation) -> dict[str, Any]:
    return (high_level_operation(equation) or equation).params


def nest_of(equation: Equation) -> Nest | None:
    """None for an equation that holds no program."""
    name = primitive_of(equation)
    if _is_expanded(equation):
        return Nest.CUSTOM
    if not (blocks := blocks_of(equation)):
        return None
    nest = _NESTS.get(name, Nest.COMBINER if name.startswith(_COMBINERS) else Nest.UNKNOWN)
    if nest in (*DIFFERENTIATED, Nest.CUSTOM):  # A release of JAX may give a known name another meaning.
        counts = len(equation.invars) - (nest is Nest.COND), len(equation.outvars)
        if any((len(bare(block).invars), len(bare(block).outvars)) != counts for block in blocks):
            return Nest.UNKNOWN
    return nest


def blocks_of(equation: Equation) -> list[Program]:
    if not _is_expanded(equation):
        return [block for value in params_of(equation).values() for block in _programs_in(value)]
    kept = vars(high_level_operation(equation))  # Analyses compare its variables, so each must get the same block.
    if "jaxpar_block" not in kept:
        with equation.ctx.manager:
            expand = jax.make_jaxpr(lambda *inputs: equation.primitive.to_lojax(*inputs, **equation.params))
            kept["jaxpar_block"] = expand(*(atom.aval for atom in equation.invars))
    return [kept["jaxpar_block"]]


def with_blocks(equation: Equation, blocks: Sequence[Program]) -> Equation:
    """The equation with these in place of its `blocks_of`. Those of a high-level `Nest.CUSTOM` can't be replaced."""
    assert not _is_expanded(equation)
    rest = iter(blocks)
    params = {
        name: jax.tree.map(lambda _: next(rest), value) if _programs_in(value) else value
        for name, value in params_of(equation).items()
    }
    if high_level_operation(equation) is None:
        return equation.replace(params=params)
    return with_high_level_params(equation, params)


def parts_of_scan(scan: Equation) -> tuple[int, int]:
    """How many of its arguments all turns share, and how many they carry. Each turn gets a slice of the others.

    They are told apart by their numbers of axes, since JAX's versions store these counts in different ways.
    """

    def unsliced(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(len(shape_of(x)) == len(shape_of(y)) for x, y in zip(outer, inner, strict=True))

    body = bare(blocks_of(scan)[0])
    carried = unsliced(scan.outvars, body.outvars)
    return unsliced(scan.invars, body.invars) - carried, carried


def shape_of(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _is_expanded(equation: Equation) -> bool:
    operation = high_level_operation(equation)
    return operation is not None and type(operation).__name__ not in _REPLACED


def _programs_in(value: Any) -> list[Program]:
    return [each for each in (value if isinstance(value, tuple | list) else (value,)) if hasattr(each, "eqns")]
