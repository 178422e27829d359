"""A function's program with its calls opened, so that each operation can be seen and moved."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util
from jax.extend.core import primitives

from jaxpar._trees import PyTree
from jaxpar.parallel._collectives import LANE_AXIS, Axis
from jaxpar.parallel._programs import Program, bare, pruned

StandIn = Callable[[core.JaxprEqn], Callable[..., jax.Array] | None]
"""For an equation, a function to call in its place, if any."""

_CALLS = {"jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}
_BROADCASTING = {"add", "sub", "mul", "div", "rem", "max", "min", "select_n", "eq", "ne", "lt", "le", "gt", "ge"}
_BLOCKS = {"scan", "while", "cond", "custom_linear_solve", primitives.remat_p.name}


def flat_program(
    fn: Callable[..., PyTree], inputs: PyTree, stand_in: StandIn, lanes: int
) -> tuple[Any, list[Any], Any]:
    """The jaxpr of `fn(*inputs)` with nothing unused in it, its constants, and the structure of its results."""

    def flat(*inputs: PyTree) -> PyTree:
        program, shapes = jax.make_jaxpr(fn, return_shape=True)(*inputs)
        return jax.tree.unflatten(
            jax.tree.structure(shapes), _opened(program, jax.tree.leaves(inputs), stand_in, _Spread())
        )

    program, shapes = jax.make_jaxpr(flat, axis_env=[(LANE_AXIS, lanes)], return_shape=True)(*inputs)
    # Opened and pruned, the constants are arguments like any other.
    jaxpr = bare(program)
    names = jaxpr.debug_info.with_unknown_names()
    jaxpr = core.Jaxpr([], [*jaxpr.constvars, *jaxpr.invars], jaxpr.outvars, jaxpr.eqns, jaxpr.effects, names)
    return pruned(jaxpr), list(program.consts), jax.tree.structure(shapes)


def names_lanes(equation: core.JaxprEqn) -> bool:
    """Whether it, or anything inside it, combines the lanes or asks for a lane's number."""
    axes = equation.params.get("axes", equation.params.get("axis_name"))
    if LANE_AXIS in (axes if isinstance(axes, tuple) else (axes,)):
        return True
    return any(names_lanes(each) for body in core.jaxprs_in_params(equation.params) for each in body.eqns)


class Values(dict[Any, Any]):
    """The values of a program's variables, as far as it has run."""

    def of(self, atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else self[atom] for atom in atoms]

    def set(self, variables: Sequence[Any], values: Sequence[Any]) -> None:
        self.update(zip(variables, values, strict=True))


def bound(equation: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    primitive: Any = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def as_part_of(equation: core.JaxprEqn) -> Any:
    """What is traced inside has the equation's name in a profile, and its line in an error."""
    names = source_info_util.current_name_stack() + equation.source_info.name_stack
    return source_info_util.user_context(equation.source_info.traceback, name_stack=names)


class _Spread:
    """Broadcasts each scalar once for each shape.

    XLA merges equal broadcasts at an early stage, but only for several devices, and it then rewrites by their number of
    users: a division may become a product. Merged here, they are the same for one device.
    """

    def __init__(self) -> None:
        self._made: dict[Any, tuple[Any, jax.Array]] = {}

    def __call__(self, x: Any, shape: tuple[int, ...]) -> Any:
        if jnp.ndim(x) or not shape:
            return x
        key = (id(x) if isinstance(x, jax.core.Tracer) else np.asarray(x).tobytes()), jax.typeof(x).dtype, shape
        if key not in self._made:
            self._made[key] = x, jax.lax.broadcast(x, shape)  # While `x` is held, nothing else gets its id.
        return self._made[key][1]


def _opened(program: Program, inputs: Sequence[Any], stand_in: StandIn, spread: _Spread) -> list[Any]:
    values = Values()
    values.set([*bare(program).constvars, *bare(program).invars], [*getattr(program, "consts", ()), *inputs])
    for equation in bare(program).eqns:
        with as_part_of(equation):
            values.set(equation.outvars, _results(equation, values.of(equation.invars), stand_in, spread))
    return values.of(bare(program).outvars)


def _results(equation: Any, inputs: list[Any], stand_in: StandIn, spread: _Spread) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    # A remat needs no barrier of its own then: it recomputes in other pieces than the forward pass ran in.
    if name in _CALLS or (equation.primitive is primitives.remat_p and names_lanes(equation)):
        return _opened(params.get("jaxpr") or params.get("call_jaxpr") or params["call"], inputs, stand_in, spread)
    if name == "reduce_scatter" and names_lanes(equation):  # The gradient of a gather.
        lanes, axis = Axis(LANE_AXIS), params["scatter_dimension"]
        return [lanes.own(lanes.sum(inputs[0]).swapaxes(0, axis)).swapaxes(0, axis)]
    if name in _BLOCKS:
        return bound(
            equation.replace(params=jax.tree.map(lambda x: _flat_body(x, stand_in), params, is_leaf=_is_leaf)), inputs
        )
    if name in _BROADCASTING or (name == "broadcast_in_dim" and not jnp.ndim(inputs[0])):
        inputs = [spread(x, equation.outvars[0].aval.shape) for x in inputs]
        if name == "broadcast_in_dim":
            return inputs
    fn = stand_in(equation)
    return bound(equation, inputs) if fn is None else [fn(*inputs)]


def _is_leaf(node: Any) -> bool:
    return not isinstance(node, dict | tuple)


def _flat_body(body: Any, stand_in: StandIn) -> Any:
    if not isinstance(bare(body), core.Jaxpr):
        return body
    flat = jax.make_jaxpr(lambda *inputs: _opened(body, inputs, stand_in, _Spread()))(
        *(x.aval for x in bare(body).invars)
    )
    return flat if bare(body) is not body or flat.consts else bare(flat)
