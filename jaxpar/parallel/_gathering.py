"""FSDP for any model: each split weight is gathered just before the operation that needs it whole.

Left to itself, XLA gathers all weights at once, or the activations instead. So the weights are followed through the
traced program. One stays split while it is only cast, sliced, reshaped or handed to a scan or a call, so what gets
gathered is one layer's part of it, in the compute type.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core
from jax.extend.core import primitives

from jaxpar.parallel._programs import CALLS, Program, bare, checkpointed, equation_of, with_body, with_equations
from jaxpar.parallel._slicing import Slicing, SplitAxis

Equations = list[core.JaxprEqn]

_ELEMENTWISE = {"convert_element_type", "copy", "stop_gradient", "name", "neg", "abs", "square", "integer_pow"}
_ELEMENTWISE |= {"add", "sub", "mul", "div"}
_NEED_NO_GATHER = {"reduce_sum", "reduce_max", "reduce_min"}


@dataclass(frozen=True)
class Gathering:
    """The edit for a program whose arguments are weights.

    Attributes:
        names: Those of the arguments, in order.
        in_turn: Holds a gather back until the operation's other inputs are there, so none overlaps with computation.
    """

    slicing: Slicing
    names: Sequence[str]
    in_turn: bool

    def __call__(self, program: Program) -> Program:
        axes = [self.slicing.axis(x.aval.shape, name) for x, name in zip(bare(program).invars, self.names, strict=True)]
        return self._follow(program, axes, recomputed=False, is_whole=True)[0]

    def _follow(
        self, program: Program, axes: Sequence[SplitAxis], recomputed: bool, is_whole: bool = False
    ) -> tuple[Program, list[SplitAxis]]:
        """From the split axis of each argument, the edited program and the split axis of each result."""
        split = dict(zip(bare(program).invars, axes, strict=True))

        def axes_of(atoms: Sequence[Any]) -> list[SplitAxis]:
            return [split.get(atom) if isinstance(atom, core.Var) else None for atom in atoms]

        equations: Equations = []
        latest: tuple[int, Equations] | None = None
        for equation in bare(program).eqns:
            given = axes_of(equation.invars)
            if all(axis is None for axis in given) or equation.primitive.name in _NEED_NO_GATHER:
                equations.append(equation)
            elif equation.primitive in CALLS:
                edited, left = self._enter(equation, given, recomputed)
                equations += edited
                latest = None
                split.update(zip(equation.outvars, left, strict=True))
            elif (axis := self._axis_after(equation, given)) is not None:
                equations.append(equation)
                split[equation.outvars[0]] = axis
            elif recomputed or equation.effects:
                equations += self._gathered(equation, given)
            else:  # The backward pass gathers again, since keeping each layer's weights would keep the whole model.
                gathered = self._gathered(equation, given)
                latest = len(equations), gathered
                equations.append(checkpointed(program, gathered, equation.outvars, policy=_is_no_gather))
        if is_whole and latest:  # The backward pass starts with the last layer, so its weight may as well stay.
            equations[latest[0] : latest[0] + 1] = latest[1]
        return with_equations(program, equations), axes_of(bare(program).outvars)

    def _enter(self, call: Any, given: list[SplitAxis], recomputed: bool) -> tuple[Equations, list[SplitAxis]]:
        body = call.params["jaxpr"]
        if call.primitive is not primitives.scan_p:
            body, left = self._follow(body, given, recomputed or call.primitive is primitives.remat_p)
            return [with_body(call, body)], left

        def is_stacked(outer: Any, inner: Any) -> bool:
            return outer.aval.ndim > inner.aval.ndim

        def inside(outer: Any, inner: core.Var, axis: SplitAxis) -> SplitAxis:
            if is_stacked(outer, inner):
                return axis - 1 if axis else None
            # A weight that every turn uses whole, as in an RNN, is gathered once, before the loop.
            uses = {each.primitive for each in bare(body).eqns if any(atom is inner for atom in each.invars)}
            return axis if uses <= {primitives.dynamic_slice_p, primitives.scan_p} else None

        entering = list(map(inside, call.invars, bare(body).invars, given))
        before = [axis if inner is None else None for axis, inner in zip(given, entering, strict=True)]
        edited, left = self._follow(body, entering, recomputed=False)
        stacked = map(is_stacked, call.outvars, bare(body).outvars)
        left = [None if axis is None else axis + shift for axis, shift in zip(left, stacked, strict=True)]
        return self._gathered(with_body(call, edited), before), left

    def _axis_after(self, equation: Any, given: list[SplitAxis]) -> SplitAxis:
        """The split axis of the result, if each device can make its slice of that from its own."""
        if equation.primitive.multiple_results:
            return None
        name, params = equation.primitive.name, equation.params
        weight, axis = next((v, axis) for v, axis in zip(equation.invars, given, strict=True) if axis is not None)
        old, new = weight.aval.shape, equation.outvars[0].aval.shape
        if name in _ELEMENTWISE:
            return axis if new == old else None
        if name == "transpose":
            return params["permutation"].index(axis)
        if name in ("slice", "dynamic_slice") or (name == "concatenate" and len(set(given)) == 1):
            return axis if new[axis] == old[axis] else None
        if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
            same_start = (at for at in range(len(new)) if math.prod(new[:at]) == math.prod(old[:axis]))
            return next((at for at in same_start if new[at] % self.slicing.parts == 0), None)
        return None

    def _gathered(self, equation: core.JaxprEqn, given: list[SplitAxis]) -> Equations:
        """`equation`, after a gather of each of its split inputs."""
        before, inputs = [], list(equation.invars)
        if self.in_turn and not equation.effects and any(axis is not None for axis in given):
            before.append(equation_of(lambda *arrays: jax.lax.optimization_barrier(arrays), inputs, equation))
            inputs = list(before[-1].outvars)
        for place, axis in enumerate(given):
            if axis is not None:
                before.append(equation_of(self._gather(axis, equation), [inputs[place]], equation))
                inputs[place] = before[-1].outvars[0]
        return [*before, equation.replace(invars=inputs)]

    def _gather(self, axis: int, user: Any) -> Callable[[jax.Array], jax.Array]:
        """A constraint's own gradient is the same constraint, which would all-reduce whole gradients."""

        def in_slices(array: jax.Array) -> jax.Array:
            return jax.lax.with_sharding_constraint(array, self.slicing.along(axis))

        def whole(weight: jax.Array) -> jax.Array:
            return jax.lax.with_sharding_constraint(in_slices(weight), self.slicing.along(None))

        def backward(_: None, gradient: jax.Array) -> tuple[jax.Array]:
            if _has_groups_and_odd_rows(user, self.slicing.parts):
                gradient = jax.lax.with_sharding_constraint(gradient, self.slicing.along(None))
            return (in_slices(gradient),)

        gather = jax.custom_vjp(whole)
        gather.defvjp(lambda weight: (whole(weight), None), backward)
        return gather


def _has_groups_and_odd_rows(equation: Any, parts: int) -> bool:
    """XLA would split such a convolution's kernel gradient within its groups, and abort the process."""
    if equation.primitive is not primitives.conv_general_dilated_p or equation.params["feature_group_count"] == 1:
        return False
    return equation.invars[0].aval.shape[equation.params["dimension_numbers"].lhs_spec[0]] % parts != 0


def _is_no_gather(primitive: core.Primitive, *_: Any, **__: Any) -> bool:
    """The gather of a frozen weight isn't differentiated, so it stays one call."""
    return primitive.name not in ("sharding_constraint", "optimization_barrier", "custom_vjp_call")
