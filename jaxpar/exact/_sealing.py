"""Keeps XLA from rounding an operation in a way that depends on what is around it.

XLA fuses neighbouring operations, and a fused product and sum round once instead of twice. What is a neighbour changes
with the topology. A CPU's compiler drops `optimization_barrier` before it fuses, so `sealed` and `pinned` both rest on
a zero that the compiler can't know to be one. They work on a *flat* program, whose calls have been opened.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxpar._jaxpr import Across, Equation, Nest, Program, Values, Variable, primitives, programs, variables
from jaxpar._trees import PyTree
from jaxpar.backend import repeatable_form
from jaxpar.exact._slices import Slices, Split, hidden_zero
from jaxpar.parallel import LANE_AXIS, Axis


def across_lanes(equation: Equation) -> Across | None:
    """How the equation, or anything inside it, combines the lanes or asks for a lane's number, if it does."""
    return primitives.across(equation, LANE_AXIS)


def flat_program(
    fn: Callable[..., PyTree], inputs: PyTree, platform: str, lanes: int
) -> tuple[Program, list[Any], Any]:
    """The flat program of `fn(*inputs)`, the constants that are its first arguments, and its results' structure."""

    def flat(*inputs: PyTree) -> PyTree:
        program, shapes = jax.make_jaxpr(fn, return_shape=True)(*inputs)
        return jax.tree.unflatten(
            jax.tree.structure(shapes), _Flattener(platform).run(program, jax.tree.leaves(inputs))
        )

    program, shapes = jax.make_jaxpr(flat, axis_env=[(LANE_AXIS, lanes)], return_shape=True)(*inputs)
    return *programs.opened(program), jax.tree.structure(shapes)


class _Flattener:
    """Traces a program again with its calls opened, and with its products in the backend's repeatable form."""

    def __init__(self, platform: str) -> None:
        self._platform = platform
        self._broadcasts: dict[Any, tuple[Any, jax.Array]] = {}

    def run(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        return programs.evaluate(program, inputs, self._results)

    def _results(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        nest, blocks = programs.nest_of(equation), programs.blocks_of(equation)
        # A remat needs no barrier of its own then: it recomputes in other pieces than the forward pass ran in.
        if nest in (Nest.CALL, Nest.CUSTOM) or (nest is Nest.REMAT and across_lanes(equation)):
            return self.run(blocks[0], inputs)
        if nest in (Nest.REMAT, Nest.SCAN, Nest.WHILE, Nest.COND, Nest.SOLVE):
            return programs.bound(programs.with_blocks(equation, list(map(self._flat_block, blocks))), inputs)
        if nest is None and across_lanes(equation) is Across.SUM_AND_SPLIT:  # The gradient of a gather.
            lanes, axis = Axis(LANE_AXIS), primitives.dimension_of(equation)
            return [lanes.own(lanes.sum(inputs[0]).swapaxes(0, axis)).swapaxes(0, axis)]
        if primitives.is_scalar_broadcast(equation):
            return [self._broadcast(inputs[0], equation.outvars[0].aval.shape)]
        if primitives.takes_scalars(equation):
            inputs = [self._broadcast(x, equation.outvars[0].aval.shape) for x in inputs]
        programs.refuse_hidden(equation, lambda each: repeatable_form(self._platform, each), "make a product exact")
        form = repeatable_form(self._platform, equation)
        return programs.bound(equation, inputs) if form is None else [form(*inputs)]

    def _flat_block(self, block: Program) -> Program:
        return programs.retraced(block, lambda inputs: _Flattener(self._platform).run(block, inputs))

    def _broadcast(self, x: Any, shape: tuple[int, ...]) -> Any:
        """Broadcasts each scalar once for each shape.

        XLA merges equal broadcasts at an early stage, but only for several devices, and it then rewrites by their
        number of users: a division may become a product. Merged here, they are the same for one device.
        """
        if jnp.ndim(x) or not shape:
            return x
        key = (id(x) if isinstance(x, jax.core.Tracer) else np.asarray(x).tobytes()), jax.typeof(x).dtype, shape
        if key not in self._broadcasts:
            self._broadcasts[key] = x, jax.lax.broadcast(x, shape)  # While `x` is held, nothing else gets its id.
        return self._broadcasts[key][1]


def hidden(constants: Sequence[Any], zero: jax.Array) -> list[jax.Array]:
    """Hides constants from XLA, which would turn a division by one into a product, but only on a single device."""
    return [jnp.where(zero == 0, x, jnp.zeros_like(x)) for x in constants]


def sealed(
    fn: Callable[[list[Any]], list[jax.Array]],
    inputs: Sequence[Any],
    results: Sequence[Any],
    zero: jax.Array,
    edge: Callable[[Any], Any] = list,
) -> list[jax.Array]:
    """Runs `fn(inputs)` as a branch that is always taken. XLA compiles a branch by itself, whatever is around it.

    Arrays go in and out as vectors, so that no choice of layout does. At both sides of the branch, they pass through
    `edge`. `results` has the shapes and the types of what `fn` returns.
    """
    arrays = {at: x for at, x in enumerate(inputs) if not isinstance(x, Split)}

    def run(*vectors: jax.Array) -> list[jax.Array]:
        shaped = {at: x.reshape(jnp.shape(arrays[at])) for at, x in zip(arrays, edge(vectors), strict=True)}
        return edge(_as_vectors(fn([shaped.get(at, x) for at, x in enumerate(inputs)])))

    def never(*_: jax.Array) -> list[jax.Array]:
        return _as_vectors([jnp.zeros(x.shape, x.dtype) for x in results])

    vectors = jax.lax.switch(zero, [run, never], *_as_vectors(edge(list(arrays.values()))))
    return edge([x.reshape(like.shape) for x, like in zip(vectors, results, strict=True)])


def _as_vectors(arrays: Sequence[Any]) -> list[Any]:
    return [x.reshape(-1) if jnp.ndim(x) > 1 else x for x in arrays]


def zeros_for(variable: Variable) -> jax.Array:
    return jnp.zeros(variable.aval.shape, variable.aval.dtype)


@jax.custom_jvp
def _pinned(x: jax.Array, zero: jax.Array) -> jax.Array:
    bits = jnp.dtype(f"uint{8 * x.dtype.itemsize}")
    return jax.lax.bitcast_convert_type(jax.lax.bitcast_convert_type(x, bits) ^ zero.astype(bits), x.dtype)


_pinned.defjvps(lambda change, *_: change, None)
pinned = jax.jit(_pinned)
"""Rounds the floats `x` to their type here and now. Unlike a branch, it leaves XLA free to fuse and to split."""


def on_any_slices(
    fn: Callable[..., PyTree], slices: Slices, platform: str, integer: jax.Array, *inputs: PyTree
) -> PyTree:
    """Runs `fn(*inputs)` with the same bits however they are split. `integer` is any that is unknown to XLA.

    This is for the part of a step that has no rows, such as the optimizer. Plain arithmetic stays on the slices, and is
    rounded after every operation. Anything else, such as a norm, is sealed, and gathers one array at a time.
    """
    jaxpr, constants, structure = flat_program(fn, inputs, platform, 1)
    zero = hidden_zero(integer)
    results = _run(slices, zero, jaxpr, [*hidden(constants, zero), *jax.tree.leaves(inputs)])
    return jax.tree.unflatten(structure, results)


def _run(slices: Slices, zero: jax.Array, program: Program, arguments: list[Any]) -> list[Any]:
    jaxpr = programs.bare(program)
    values = Values(zip(jaxpr.invars, arguments, strict=True))
    whole = functools.partial(jax.lax.with_sharding_constraint, shardings=NamedSharding(slices.mesh, PartitionSpec()))
    parts = _parts(jaxpr)
    read_whole = {variable for part in parts if hasattr(part, "eqns") for variable in part.invars}
    filled = {equation.outvars[0] for equation in jaxpr.eqns if primitives.is_scalar_broadcast(equation)}
    split = {variable for variable in read_whole - filled if slices.has(variable.aval)}
    for part in parts:
        inputs = values.of(part.invars)
        if hasattr(part, "eqns"):
            inputs = [slices.of_global(x) if own in split else x for own, x in zip(part.invars, inputs, strict=True)]
            results = sealed(
                functools.partial(slices.run, part),
                inputs,
                [x.aval for x in part.outvars],
                zero,
                whole,
            )
        elif programs.nest_of(part) is Nest.COND:
            results = programs.call_again(part, inputs, functools.partial(_run, slices, zero))
        else:
            with programs.as_part_of(part):
                results = _rounded(part, inputs, zero)
            # Otherwise XLA slices a gradient that each device has whole, only to gather it again for its norm.
            results = [
                whole(x) if own in read_whole and own not in split else x
                for own, x in zip(part.outvars, results, strict=True)
            ]
        values.set(part.outvars, results)
    return values.of(jaxpr.outvars)


def _rounded(equation: Equation, inputs: list[Any], zero: jax.Array) -> list[Any]:
    if not primitives.rounds(equation):
        return programs.bound(equation, inputs)
    if primitives.is_division(equation):
        # XLA may multiply by the inverse of a divisor that it knows to be a broadcast. This one depends on `inputs[0]`.
        inputs = [inputs[0], jnp.where((zero == 0) | (inputs[0] == 0), inputs[1], inputs[0])]
    return [pinned(programs.bound(equation, inputs)[0], zero)]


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
            parts.append(programs.part_of(jaxpr, run[::-1], results))
            read_later.update(parts[-1].invars)
            run.clear()

    for equation in reversed(jaxpr.eqns):
        is_block = programs.nest_of(equation) in (Nest.SHARD_MAP, Nest.COND)
        joins = run and all(variable not in read_later or not variable.aval.ndim for variable in equation.outvars)
        if not is_block and (joins or not primitives.works_on_slices(equation)):
            run.append(equation)
        else:
            close()
            parts.append(equation)
            read_later.update(variables(equation.invars))
    close()
    return parts[::-1]
