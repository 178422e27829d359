"""Edits to a traced step that keep 16 bits from spoiling what needs more. Neither changes a type that the user sees.

`rounded_late` puts off the cast of a pytree's weights. `with_wide_lookups` adds up a table's gradient in float32.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives
from jax.typing import DTypeLike

from jaxpar._trees import PyTree
from jaxpar.parallel import (
    CALLS,
    Axis,
    Program,
    Values,
    as_part_of,
    bare,
    bound,
    equation_of,
    parts_of_scan,
    variables,
    with_body,
    with_equations,
)

NARROW = (jnp.bfloat16, jnp.float16)

_LEARNS, _FROZEN = "jaxpar_learns", "jaxpar_frozen"
_ANY_WIDTH = {"slice", "dynamic_slice", "gather", "squeeze", "reshape", "transpose", "broadcast_in_dim", "rev", "tile"}
_ANY_WIDTH |= {"concatenate", "stack", "split", "select_n", "stop_gradient", "copy", "name"}
_ANY_WIDTH |= {"add", "sub", "mul", "div", "rem", "neg", "abs", "square", "pow", "integer_pow", "sqrt", "rsqrt"}
_ANY_WIDTH |= {"sin", "cos", "exp", "log"}


def in_compute_type(weight: jax.Array, dtype: DTypeLike, *, frozen: bool) -> jax.Array:
    """A pytree's weight, as the user's function gets it."""
    if frozen and dtype in NARROW and weight.dtype == jnp.float32 and weight.ndim < 2:
        # Weakly typed, like a Python float: it takes 16 bits only where it meets them, so a bias widens nothing.
        return primitives.convert_element_type_p.bind(weight, new_dtype=weight.dtype, weak_type=True, sharding=None)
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
    if not any(map(_mark_of, bare(program).eqns)):
        return program
    return jax.make_jaxpr(lambda *inputs: _rounded(_run(program, inputs)))(*(x.aval for x in bare(program).invars))


def _mark_of(equation: Any) -> str | None:
    if equation.primitive is not primitives.convert_element_type_p or equation.invars[0].aval.dtype != jnp.float32:
        return None
    return next((x.name for x in equation.source_info.name_stack.stack if x.name in (_LEARNS, _FROZEN)), None)


def _rounded(values: Sequence[Any]) -> list[Any]:
    return [value.rounded if isinstance(value, _Unrounded) else value for value in values]


def _run(program: Program, inputs: Sequence[Any]) -> list[Any]:
    values = Values()
    values.set([*bare(program).constvars, *bare(program).invars], [*getattr(program, "consts", ()), *inputs])
    for equation in bare(program).eqns:
        with as_part_of(equation):
            values.set(equation.outvars, _results(equation, values.of(equation.invars)))
    return values.of(bare(program).outvars)


def _results(equation: Any, inputs: list[Any]) -> list[Any]:
    name, unrounded = equation.primitive.name, [x for x in inputs if isinstance(x, _Unrounded)]
    if name == "convert_element_type" and not unrounded:
        dtype, mark = equation.params["new_dtype"], _mark_of(equation)
        if dtype in NARROW and (mark or jnp.issubdtype(equation.invars[0].aval.dtype, jnp.signedinteger)):
            return [_Unrounded(jnp.asarray(inputs[0], jnp.float32), dtype, mark == _FROZEN)]
    if unrounded and (equation.primitive in CALLS or name == "cond"):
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
            results = bound(equation, wide)
            return results if widens else [_Unrounded(x, unrounded[0].dtype, True) for x in results]
    return bound(equation, _rounded(inputs))


def _widened(x: Any) -> jax.Array:
    return x.wide if isinstance(x, _Unrounded) else jnp.asarray(x, jnp.float32)


def _entered(call: Any, inputs: list[Any]) -> list[Any]:
    params = call.params
    if call.primitive is primitives.jit_p:
        return _run(params["jaxpr"], inputs)

    def block(body: Program, *inputs: Any) -> list[Any]:
        copies = jax.tree.map(lambda x: x, inputs)  # What is rounded in here mustn't be remembered outside.
        return _rounded(_run(body, copies))

    if call.primitive is primitives.remat_p:
        body = functools.partial(block, params["jaxpr"])
        return jax.checkpoint(body, policy=params["policy"], prevent_cse=bool(params["prevent_cse"]))(*inputs)
    if call.primitive is primitives.cond_p:
        return jax.lax.switch(inputs[0], [functools.partial(block, body) for body in params["branches"]], *inputs[1:])
    shared, carried = parts_of_scan(call)

    def turn(carry: list[Any], own: list[Any]) -> tuple[list[Any], list[Any]]:
        results = block(params["jaxpr"], *inputs[:shared], *carry, *own)
        return results[:carried], results[carried:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    last, stacked = jax.lax.scan(
        turn, _rounded(inputs[shared : shared + carried]), inputs[shared + carried :], **options
    )
    return [*last, *stacked]


def with_wide_lookups(axis: Axis, data: PyTree, program: Program) -> Program:
    """Added up in 16 bits, the gradient of a table's row would stop growing after a few hundred lookups.

    A table is any array that doesn't come from `data`, the batch that `program` has among its constants.
    """
    fields = {id(leaf) for leaf in jax.tree.leaves(data)}
    from_data = {x for x, value in zip(bare(program).constvars, program.consts, strict=True) if id(value) in fields}
    return _with_wide_lookups(axis, program, from_data)


def _with_wide_lookups(axis: Axis, program: Program, from_data: set[core.Var]) -> Program:
    """Adds to `from_data` the variables that depend on it."""

    def inside(body: Program, call: core.JaxprEqn, inputs: Sequence[Any]) -> Program:
        own = {x for x, atom in zip(bare(body).invars, inputs, strict=True) if _is_among(atom, from_data)}
        edited = _with_wide_lookups(axis, body, own)
        from_data.update(x for x, atom in zip(call.outvars, bare(body).outvars, strict=True) if _is_among(atom, own))
        return edited

    def edited(equation: Any) -> core.JaxprEqn:
        inputs, params = equation.invars, equation.params
        if equation.primitive in CALLS:
            return with_body(equation, inside(params["jaxpr"], equation, inputs))
        if equation.primitive is primitives.cond_p:
            branches = tuple(inside(body, equation, inputs[1:]) for body in params["branches"])
            return equation.replace(params=params | {"branches": branches})
        if not from_data.isdisjoint(variables(inputs)):
            from_data.update(equation.outvars)
        is_lookup = equation.primitive is primitives.gather_p and not params["unique_indices"]
        if not is_lookup or inputs[0].aval.dtype not in NARROW or _is_among(inputs[0], from_data):
            return equation
        lookup = _wide_lookup(equation, axis if _is_among(inputs[1], from_data) else Axis())
        return equation_of(lookup, inputs, equation).replace(outvars=equation.outvars)

    return with_equations(program, list(map(edited, bare(program).eqns)))


def _is_among(atom: Any, found: set[core.Var]) -> bool:
    return isinstance(atom, core.Var) and atom in found


def _wide_lookup(gather: Any, axis: Axis) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """Each device adds up its own lookups in float32. Rounded, they then cross devices like any other gradient."""
    numbers, shape = gather.params["dimension_numbers"], gather.invars[1].aval.shape
    devices = 1 if axis.split is None else axis.split.num_devices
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
        copies, shares = axis.own(jax.lax.broadcast(change, (devices,))), indices.reshape(devices, -1, *shape[1:])
        return lookup(*primals), jax.lax.collapse(jax.vmap(wide, out_axes=at)(copies, shares), at, at + 2)

    return lookup
