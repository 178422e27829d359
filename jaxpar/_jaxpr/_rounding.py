"""Edits that keep 16 bits from spoiling what needs more. None of them changes a type that the user sees."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jaxpar._jaxpr.programs import (
    DIFFERENTIATED,
    Equation,
    Nest,
    Program,
    bare,
    blocks_of,
    bound,
    call_again,
    equation_of,
    evaluate,
    nest_of,
    params_of,
    parts_of_scan,
    primitive_of,
    refuse_hidden,
    retraced,
    scope_of,
    variables,
    with_blocks,
    with_equations,
)
from jaxpar._trees import PyTree

NARROW = (jnp.bfloat16, jnp.float16)

_LEARNS, _FROZEN = "jaxpar_learns", "jaxpar_frozen"
_ANY_WIDTH = {"slice", "dynamic_slice", "gather", "squeeze", "reshape", "transpose", "broadcast_in_dim", "rev", "tile"}
_ANY_WIDTH |= {"concatenate", "stack", "split", "select_n", "stop_gradient", "copy", "name"}
_ANY_WIDTH |= {"add", "sub", "mul", "div", "rem", "neg", "abs", "square", "pow", "integer_pow", "sqrt", "rsqrt"}
_ANY_WIDTH |= {"sin", "cos", "exp", "log"}
_VIEWS = ("slice", "dynamic_slice", "squeeze", "reshape", "transpose")


@jax.custom_jvp
def with_gradient_of(formula: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, which is a result of `formula` that was got otherwise. The compiler drops the formula's computation."""
    return value


with_gradient_of.defjvp(lambda primals, tangents: (with_gradient_of(*primals), tangents[0]))


def in_compute_type(weight: jax.Array, dtype: DTypeLike, *, frozen: bool) -> jax.Array:
    """Casts a weight of a plain pytree for the user's function, and marks the cast for `rounded_late`."""
    if frozen and dtype in NARROW and weight.dtype == jnp.float32 and weight.ndim < 2:
        # Weakly typed, like a Python float: it takes 16 bits only where it meets them, so a bias widens nothing.
        return jax.lax.convert_element_type_p.bind(weight, new_dtype=weight.dtype, weak_type=True, sharding=None)
    with jax.named_scope(_FROZEN if frozen else _LEARNS):
        return weight.astype(dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Unrounded:
    """Stands for an array of 16 bits, and has the value that it would be rounded from."""

    wide: jax.Array
    dtype: Any = field(metadata={"static": True})
    is_frozen: bool = field(metadata={"static": True})

    @functools.cached_property
    def rounded(self) -> jax.Array:
        return self.wide.astype(self.dtype)


def rounded_late(program: Program) -> Program:
    """Moves each cast of `in_compute_type` to where the weight meets an activation or a 16-bit product.

    What is computed from frozen arrays and integers alone, such as the cosines of a table of angles, stays in float32
    until then. A weight that a loop uses in every turn is cast inside it, so its gradient adds up in float32.
    """
    if not any(map(_mark_of, program.eqns)):
        return program
    return retraced(program, lambda inputs: _rounded(evaluate(program, inputs, _results)))


def _mark_of(equation: Equation) -> str | None:
    is_cast = equation.primitive.name == "convert_element_type" and equation.invars[0].aval.dtype == jnp.float32
    return scope_of(equation, (_LEARNS, _FROZEN)) if is_cast else None


def _rounded(values: Sequence[Any]) -> list[Any]:
    return [value.rounded if isinstance(value, _Unrounded) else value for value in values]


def _results(equation: Equation, inputs: list[Any]) -> list[Any]:
    name, unrounded = primitive_of(equation), [x for x in inputs if isinstance(x, _Unrounded)]
    if name == "convert_element_type" and not unrounded:
        dtype, mark = equation.params["new_dtype"], _mark_of(equation)
        if dtype in NARROW and (mark or jnp.issubdtype(equation.invars[0].aval.dtype, jnp.signedinteger)):
            return [_Unrounded(jnp.asarray(inputs[0], jnp.float32), dtype, mark == _FROZEN)]
    if unrounded and nest_of(equation) in DIFFERENTIATED:
        return _entered(equation, inputs)
    if any(x.is_frozen for x in unrounded):
        narrow = [atom.aval.dtype in NARROW for atom in equation.invars]
        has_activation = any(
            is_narrow and isinstance(atom, core.Var) and not isinstance(x, _Unrounded)
            for is_narrow, atom, x in zip(narrow, equation.invars, inputs, strict=True)
        )
        stays_wide = all(result.aval.dtype in (jnp.float32, jnp.float64) for result in equation.outvars)
        widens = stays_wide and (name == "convert_element_type" or (name == "dot_general" and not all(narrow)))
        if not has_activation and (widens or name in _ANY_WIDTH):
            wide = [_widened(x) if is_narrow else x for is_narrow, x in zip(narrow, inputs, strict=True)]
            results = checkpoint_name(wide, params_of(equation)["name"]) if name == "name" else bound(equation, wide)
            return results if widens else [_Unrounded(x, unrounded[0].dtype, True) for x in results]
    return bound(equation, _rounded(inputs))


def _widened(x: Any) -> jax.Array:
    return x.wide if isinstance(x, _Unrounded) else jnp.asarray(x, jnp.float32)


def _entered(call: Equation, inputs: list[Any]) -> list[Any]:
    if nest_of(call) is Nest.CALL:
        return evaluate(blocks_of(call)[0], inputs, _results)
    if nest_of(call) is Nest.SCAN:
        shared, carried = parts_of_scan(call)
        inputs[shared : shared + carried] = _rounded(inputs[shared : shared + carried])

    def run(block: Program, inputs: list[Any]) -> list[Any]:
        copies = jax.tree.map(lambda x: x, inputs)  # What is rounded in here mustn't be remembered outside.
        return _rounded(evaluate(block, copies, _results))

    return call_again(call, inputs, run)


def used_only_as(program: Program, dtype: DTypeLike) -> list[bool]:
    """For each argument, whether it is cast to `dtype` before any of the program's results is computed from it."""
    otherwise = set(variables(bare(program).outvars))
    for equation in reversed(program.eqns):
        inputs, name = equation.invars, equation.primitive.name
        if nest_of(equation) in (Nest.CALL, Nest.REMAT, Nest.SCAN):
            inside = used_only_as(blocks_of(equation)[0], dtype)
            inputs = [atom for atom, is_cast in zip(inputs, inside, strict=True) if not is_cast]
        is_cast = name == "convert_element_type" and equation.params["new_dtype"] == dtype
        if not is_cast and (name not in _VIEWS or equation.outvars[0] in otherwise):
            otherwise.update(variables(inputs))
    return [argument not in otherwise for argument in bare(program).invars]


def cast_early(program: Program, weights: Sequence[jax.Array], first: int) -> tuple[Program, list[jax.Array]]:
    """Casts those weights that the program only ever casts to 16 bits, and edits it to take them in that type.

    The weights are the arguments of a bare jaxpr, from the `first` on.
    """
    weights, arguments, casts = list(weights), list(program.invars), []
    read = set(variables(atom for equation in program.eqns for atom in equation.invars))
    for dtype in NARROW:
        for at, is_cast in enumerate(used_only_as(program, dtype)[first : first + len(weights)]):
            wide = arguments[first + at]
            if is_cast and wide in read and wide.aval.dtype == jnp.float32:
                weights[at], arguments[first + at] = weights[at].astype(dtype), core.Var(wide.aval.update(dtype=dtype))
                (cast,) = jax.make_jaxpr(lambda x: x.astype(jnp.float32))(jax.ShapeDtypeStruct((), dtype)).eqns
                casts.append(cast.replace(invars=[arguments[first + at]], outvars=[wide]))
    return program.replace(invars=arguments, eqns=[*casts, *program.eqns]), weights


def with_wide_lookups(split: NamedSharding | None, data: PyTree, program: Program) -> Program:
    """Adds up the gradient of each 16-bit table in float32. In 16 bits, it would stop growing after some 256 lookups.

    A table is any array that the program indexes into and that doesn't come from `data`, the batch that it has among
    its constants. `split` says how that batch's rows are split; it is None in one device's own program.
    """
    fields = {id(leaf) for leaf in jax.tree.leaves(data)}

    def edited(program: Program, from_data: list[bool], split: NamedSharding | None) -> tuple[Program, list[bool]]:
        equations = []

        def rule(equation: Equation, given: list[bool]) -> list[bool]:
            nest, results = nest_of(equation), [any(given)] * len(equation.outvars)
            if nest in (*DIFFERENTIATED, Nest.SHARD_MAP):
                inputs, inner = given[nest is Nest.COND :], None if nest is Nest.SHARD_MAP else split
                blocks, of_each = zip(*(edited(block, inputs, inner) for block in blocks_of(equation)), strict=True)
                equation, results = with_blocks(equation, blocks), list(map(any, zip(*of_each, strict=True)))
            elif _is_narrow_lookup(equation) and not given[0]:
                lookup = _wide_lookup(equation, split if given[1] else None)
                equation = equation_of(lookup, equation.invars, equation, equation.outvars)
            refuse_hidden(equation, _is_narrow_lookup, "add up the gradient of a 16-bit table in float32")
            equations.append(equation)
            return results

        results = evaluate(program, from_data, rule, lambda _, value: id(value) in fields)
        return with_equations(program, equations), results

    return edited(program, [False] * len(bare(program).invars), split)[0]


def _is_narrow_lookup(equation: Equation) -> bool:
    is_lookup = equation.primitive.name == "gather" and not equation.params["unique_indices"]
    return is_lookup and equation.invars[0].aval.dtype in NARROW


def _wide_lookup(gather: Equation, split: NamedSharding | None) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """Each device adds up its own lookups in float32. Rounded, they then cross devices like any other gradient."""
    numbers, shape = gather.params["dimension_numbers"], gather.invars[1].aval.shape
    devices = 1 if split is None else split.num_devices
    is_split = devices > 1 and len(shape) > 1 and shape[0] % devices == 0 and not numbers.operand_batching_dims

    def wide(table: jax.Array, indices: jax.Array) -> jax.Array:
        filled = gather.replace(params=gather.params | {"fill_value": 0})
        return bound(filled, [table.astype(jnp.float32), indices])[0].astype(table.dtype)

    @jax.custom_jvp
    def lookup(table: jax.Array, indices: jax.Array) -> jax.Array:
        return bound(gather, [table, indices])[0]

    @lookup.defjvp
    def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        change, indices = tangents[0], primals[1]
        if not is_split:
            return lookup(*primals), wide(change, indices)
        at = min(set(range(len(numbers.offset_dims) + 1)) - set(numbers.offset_dims))
        copies = jax.lax.with_sharding_constraint(jax.lax.broadcast(change, (devices,)), split)
        shares = indices.reshape(devices, -1, *shape[1:])
        return lookup(*primals), jax.lax.collapse(jax.vmap(wide, out_axes=at)(copies, shares), at, at + 2)

    return lookup
