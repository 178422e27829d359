"""The part of a step that has no rows: the optimizer, clipping, the average and `after_step`.

Under "fsdp" its arrays are slices. Plain arithmetic on each element stays on them, rounded after every operation.
Anything else, such as a norm, gets whole arrays on every device and is sealed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxpar._trees import PyTree
from jaxpar.parallel._exact._flat import StandIn, Values, as_part_of, bound, flat_program
from jaxpar.parallel._exact._sealing import hidden, hidden_zero, pinned, sealed
from jaxpar.parallel._exact._stages import Equations, part_of
from jaxpar.parallel._programs import bare, variables

_ROUNDING = {"add", "sub", "mul", "div", "sqrt", "square", "integer_pow", "convert_element_type"}
_NOT_ROUNDING = {"neg", "abs", "sign", "max", "min", "clamp", "select_n", "copy", "stop_gradient", "is_finite"}
_NOT_ROUNDING |= {"eq", "ne", "lt", "le", "gt", "ge"}


def on_any_slices(
    fn: Callable[..., PyTree], mesh: Mesh, stand_in: StandIn, integer: jax.Array, *inputs: PyTree
) -> PyTree:
    """`fn(*inputs)`, with the same bits however they are split. `integer` is any that is known only at run time."""
    jaxpr, constants, structure = flat_program(fn, inputs, stand_in, 1)
    zero = hidden_zero(integer)
    results = _run(jaxpr, mesh, zero, *hidden(constants, zero), *jax.tree.leaves(inputs))
    return jax.tree.unflatten(structure, results)


def _run(jaxpr: Any, mesh: Mesh, zero: jax.Array, *arguments: Any) -> list[Any]:
    values = Values(zip(jaxpr.invars, arguments, strict=True))
    whole = functools.partial(jax.lax.with_sharding_constraint, shardings=NamedSharding(mesh, PartitionSpec()))
    parts = _parts(jaxpr)
    read_whole = {variable for part in parts if hasattr(part, "eqns") for variable in part.invars}
    for part in parts:
        inputs = values.of(part.invars)
        if hasattr(part, "eqns"):
            results = whole(sealed(part, whole(inputs), zero, whole))
        elif part.primitive.name == "cond":
            branches = [functools.partial(_run, bare(body), mesh, zero) for body in part.params["branches"]]
            results = jax.lax.switch(inputs[0], branches, *inputs[1:])
        else:
            with as_part_of(part):
                results = _rounded(part, inputs, zero)
            # Otherwise XLA slices a gradient that each device has whole, only to gather it again for its norm.
            results = [whole(x) if own in read_whole else x for own, x in zip(part.outvars, results, strict=True)]
        values.set(part.outvars, results)
    return values.of(jaxpr.outvars)


def _rounded(equation: Any, inputs: list[Any], zero: jax.Array) -> list[Any]:
    if equation.primitive.name not in _ROUNDING or not _has(jnp.floating, [equation.outvars[0].aval]):
        return bound(equation, inputs)
    if equation.primitive.name == "div":
        # XLA may multiply by the inverse of a divisor that it knows to be a broadcast. This one depends on `inputs[0]`.
        inputs = [inputs[0], jnp.where((zero == 0) | (inputs[0] == 0), inputs[1], inputs[0])]
    return [pinned(bound(equation, inputs)[0], zero)]


def _parts(jaxpr: Any) -> list[Any]:
    """Its equations, with each run of those that need whole arrays as a jaxpr.

    A run takes in the scalars before it, and what only it reads, so that the squares of a norm are never written.
    """
    parts: list[Any] = []
    run: Equations = []
    read_later = set(variables(jaxpr.outvars))

    def close() -> None:
        if run:
            results = [variable for each in run for variable in each.outvars if variable in read_later]
            parts.append(part_of(jaxpr, run[::-1], results))
            read_later.update(parts[-1].invars)
            run.clear()

    for equation in reversed(jaxpr.eqns):
        is_block = equation.primitive.name in ("shard_map", "cond")
        joins = run and all(variable not in read_later or not variable.aval.ndim for variable in equation.outvars)
        if not is_block and (joins or not _works_on_slices(equation)):
            run.append(equation)
        else:
            close()
            parts.append(equation)
            read_later.update(variables(equation.invars))
    close()
    return parts[::-1]


def _works_on_slices(equation: Any) -> bool:
    given, results = ([atom.aval for atom in atoms] for atoms in (equation.invars, equation.outvars))
    if equation.effects or _has(jnp.complexfloating, [*given, *results]):
        return False
    name = equation.primitive.name
    if name in _ROUNDING | _NOT_ROUNDING:
        return all(aval.shape in ((), results[0].shape) for aval in given)
    if name == "broadcast_in_dim":
        return not given[0].ndim
    return name in ("and", "or", "not", "reduce_and", "reduce_or")


def _has(kind: Any, avals: Sequence[Any]) -> bool:
    return any(jnp.issubdtype(aval.dtype, kind) for aval in avals)
