"""The part of a step that has no rows: the optimizer, clipping, the average and `after_step`.

Under "fsdp" its arrays are slices. Plain arithmetic on each element stays on them, rounded after every operation.
Anything else, such as a norm, gets whole arrays on every device and is sealed.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxpar import _jaxpr
from jaxpar._jaxpr import Equation, Nest, Program, Values, variables
from jaxpar._trees import PyTree
from jaxpar.exact._sealing import flat_program, hidden, hidden_zero, pinned, sealed


def on_any_slices(fn: Callable[..., PyTree], mesh: Mesh, platform: str, integer: jax.Array, *inputs: PyTree) -> PyTree:
    """Runs `fn(*inputs)` with the same bits however they are split. `integer` is any that is unknown to XLA."""
    jaxpr, constants, structure = flat_program(fn, inputs, platform, 1)
    zero = hidden_zero(integer)
    results = _run(mesh, zero, jaxpr, [*hidden(constants, zero), *jax.tree.leaves(inputs)])
    return jax.tree.unflatten(structure, results)


def _run(mesh: Mesh, zero: jax.Array, program: Program, arguments: list[Any]) -> list[Any]:
    jaxpr = _jaxpr.bare(program)
    values = Values(zip(jaxpr.invars, arguments, strict=True))
    whole = functools.partial(jax.lax.with_sharding_constraint, shardings=NamedSharding(mesh, PartitionSpec()))
    parts = _parts(jaxpr)
    read_whole = {variable for part in parts if hasattr(part, "eqns") for variable in part.invars}
    for part in parts:
        inputs = values.of(part.invars)
        if hasattr(part, "eqns"):
            results = whole(sealed(part, whole(inputs), zero, whole))
        elif _jaxpr.nest_of(part) is Nest.COND:
            results = _jaxpr.call_again(part, inputs, functools.partial(_run, mesh, zero))
        else:
            with _jaxpr.as_part_of(part):
                results = _rounded(part, inputs, zero)
            # Otherwise XLA slices a gradient that each device has whole, only to gather it again for its norm.
            results = [whole(x) if own in read_whole else x for own, x in zip(part.outvars, results, strict=True)]
        values.set(part.outvars, results)
    return values.of(jaxpr.outvars)


def _rounded(equation: Equation, inputs: list[Any], zero: jax.Array) -> list[Any]:
    if not _jaxpr.rounds(equation):
        return _jaxpr.bound(equation, inputs)
    if _jaxpr.is_division(equation):
        # XLA may multiply by the inverse of a divisor that it knows to be a broadcast. This one depends on `inputs[0]`.
        inputs = [inputs[0], jnp.where((zero == 0) | (inputs[0] == 0), inputs[1], inputs[0])]
    return [pinned(_jaxpr.bound(equation, inputs)[0], zero)]


def _parts(jaxpr: Program) -> list[Any]:
    """Lists its equations, with each run of those that need whole arrays joined into a program.

    A run takes in the scalars before it, and what only it reads, so that the squares of a norm are never written.
    """
    parts: list[Any] = []
    run: list[Equation] = []
    read_later = set(variables(jaxpr.outvars))

    def close() -> None:
        if run:
            results = [variable for each in run for variable in each.outvars if variable in read_later]
            parts.append(_jaxpr.part_of(jaxpr, run[::-1], results))
            read_later.update(parts[-1].invars)
            run.clear()

    for equation in reversed(jaxpr.eqns):
        is_block = _jaxpr.nest_of(equation) in (Nest.SHARD_MAP, Nest.COND)
        joins = run and all(variable not in read_later or not variable.aval.ndim for variable in equation.outvars)
        if not is_block and (joins or not _jaxpr.works_on_slices(equation)):
            run.append(equation)
        else:
            close()
            parts.append(equation)
            read_later.update(variables(equation.invars))
    close()
    return parts[::-1]
