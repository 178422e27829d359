"""Keeps XLA from rounding an operation in a way that depends on what is around it.

XLA fuses neighbouring operations, and a fused product and sum round once instead of twice. What is a neighbour changes
with the topology. A CPU's compiler drops `optimization_barrier` before it fuses, so `sealed` and `pinned` both rest on
a zero that the compiler can't know to be one. They work on a *flat* program, whose calls have been opened.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpar import _jaxpr
from jaxpar._jaxpr import Across, Equation, Nest, Program, Variable
from jaxpar._trees import PyTree
from jaxpar.backend import repeatable_form
from jaxpar.parallel import LANE_AXIS, Axis


def across_lanes(equation: Equation) -> Across | None:
    """How the equation, or anything inside it, combines the lanes or asks for a lane's number, if it does."""
    return _jaxpr.across(equation, LANE_AXIS)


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
    return *_jaxpr.opened(program), jax.tree.structure(shapes)


class _Flattener:
    """Traces a program again with its calls opened, and with its products in the backend's repeatable form."""

    def __init__(self, platform: str) -> None:
        self._platform = platform
        self._broadcasts: dict[Any, tuple[Any, jax.Array]] = {}

    def run(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        return _jaxpr.evaluate(program, inputs, self._results)

    def _results(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        nest, blocks = _jaxpr.nest_of(equation), _jaxpr.blocks_of(equation)
        # A remat needs no barrier of its own then: it recomputes in other pieces than the forward pass ran in.
        if nest in (Nest.CALL, Nest.CUSTOM) or (nest is Nest.REMAT and across_lanes(equation)):
            return self.run(blocks[0], inputs)
        if nest in (Nest.REMAT, Nest.SCAN, Nest.WHILE, Nest.COND, Nest.SOLVE):
            return _jaxpr.bound(_jaxpr.with_blocks(equation, list(map(self._flat_block, blocks))), inputs)
        if nest is None and across_lanes(equation) is Across.SUM_AND_SPLIT:  # The gradient of a gather.
            lanes, axis = Axis(LANE_AXIS), _jaxpr.dimension_of(equation)
            return [lanes.own(lanes.sum(inputs[0]).swapaxes(0, axis)).swapaxes(0, axis)]
        if _jaxpr.is_scalar_broadcast(equation):
            return [self._broadcast(inputs[0], equation.outvars[0].aval.shape)]
        if _jaxpr.takes_scalars(equation):
            inputs = [self._broadcast(x, equation.outvars[0].aval.shape) for x in inputs]
        _jaxpr.refuse_hidden(equation, lambda each: repeatable_form(self._platform, each), "make a product exact")
        form = repeatable_form(self._platform, equation)
        return _jaxpr.bound(equation, inputs) if form is None else [form(*inputs)]

    def _flat_block(self, block: Program) -> Program:
        return _jaxpr.retraced(block, lambda inputs: _Flattener(self._platform).run(block, inputs))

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


def hidden_zero(integer: jax.Array) -> jax.Array:
    """Makes a zero from any integer that is known only at run time. A square leaves 0 or 1 when it is divided by 4."""
    return (integer * integer) & 2


def hidden(constants: Sequence[Any], zero: jax.Array) -> list[jax.Array]:
    """Hides constants from XLA, which would turn a division by one into a product, but only on a single device."""
    return [jnp.where(zero == 0, x, jnp.zeros_like(x)) for x in constants]


def sealed(
    program: Program, inputs: Sequence[Any], zero: jax.Array, edge: Callable[[Any], Any] = list
) -> list[jax.Array]:
    """Runs `program` as a branch that is always taken. XLA compiles a branch by itself, whatever is around it.

    Arrays go in and out as vectors, so that no choice of layout does. Inside the branch, they pass through `edge`.
    """

    def shaped(vectors: Sequence[jax.Array], variables: Sequence[Variable]) -> list[jax.Array]:
        return [x.reshape(variable.aval.shape) for x, variable in zip(vectors, variables, strict=True)]

    def run(*vectors: jax.Array) -> list[jax.Array]:
        return edge(_as_vectors(_jaxpr.evaluate(program, shaped(edge(vectors), program.invars))))

    def never(*_: jax.Array) -> list[jax.Array]:
        return _as_vectors([zeros_for(result) for result in program.outvars])

    return shaped(jax.lax.switch(zero, [run, never], *_as_vectors(inputs)), program.outvars)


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
