"""Edits that save a traced step memory or time. They reach every kind of model alike, and change no result."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.sharding import NamedSharding

from jaxpar._jaxpr.programs import (
    Equation,
    Nest,
    Program,
    bare,
    blocks_of,
    checkpointed,
    equation_of,
    evaluate,
    nest_of,
    parts_of_scan,
    primitive_of,
    rewrite,
    with_blocks,
    with_equations,
)

SplitAxis = int | None
Equations = list[Equation]

_ELEMENTWISE = {"convert_element_type", "copy", "stop_gradient", "name", "neg", "abs", "square", "integer_pow"}
_ELEMENTWISE |= {"add", "sub", "mul", "div"}
_NEED_NO_GATHER = {"reduce_sum", "reduce_max", "reduce_min"}


def with_int32_scatters(program: Program) -> Program:
    """Before jax 0.12, XLA aborts on a scatter with other indices, such as a sort's gradient, if rows don't divide."""

    def rule(equation: Equation) -> list[Equation]:
        if not equation.primitive.name.startswith("scatter") or equation.invars[1].aval.dtype == "int32":
            return [equation]
        operand, indices, updates = equation.invars
        cast = equation_of(lambda x: jax.lax.convert_element_type(x, "int32"), [indices], equation)
        return [cast, equation.replace(invars=[operand, *cast.outvars, updates])]

    return rewrite(program, rule, into=set(Nest))


def with_masks(fn: Callable[[jax.Array], jax.Array], program: Program) -> Program:
    """Passes each result of `jax.random.bernoulli` through `fn`."""

    def rule(equation: Equation) -> list[Equation]:
        if equation.params.get("name") != "_bernoulli":
            return [equation]
        drawn = core.Var(equation.outvars[0].aval)
        return [equation.replace(outvars=[drawn]), equation_of(jax.jit(fn), [drawn], equation, equation.outvars)]

    return rewrite(program, rule)


def kernel_gradients_first(split: NamedSharding | None, program: Program) -> Program:
    """Has each convolution's kernel gradient computed before its input gradient.

    Left to itself, a GPU's compiler puts all kernel gradients off to the end of the step, and every layer's input and
    output gradient stay in memory until then. `split` says how rows are split; it is None in one device's own program.
    """

    def rule(equation: Equation) -> list[Equation]:
        if equation.primitive.name != "conv_general_dilated" or not _is_usual(equation, split):
            return [equation]
        convolve = functools.partial(equation.primitive.bind, **equation.params)
        ordered = _in_order(convolve, equation.invars[0].aval, equation.invars[1].aval, split)
        return [equation_of(ordered, equation.invars, equation, equation.outvars)]

    return rewrite(program, rule)


def _is_usual(convolution: Equation, split: NamedSharding | None) -> bool:
    x, numbers = convolution.invars[0].aval, convolution.params["dimension_numbers"]
    has_rows_first = numbers.lhs_spec[0] == numbers.out_spec[0] == 0 and convolution.params["batch_group_count"] == 1
    divides = split is None or x.shape[0] % split.mesh.size == 0
    return has_rows_first and divides and jnp.issubdtype(x.dtype, jnp.floating)


def _in_order(convolve: Callable[..., Any], x_like: Any, kernel_like: Any, split: NamedSharding | None) -> Any:
    def forward(x: Any, kernel: Any) -> tuple[jax.Array, Any]:
        # Each is kept for the other's gradient, if that is wanted.
        kept = x.value if kernel.perturbed else None, kernel.value if x.perturbed else None
        return convolve(x.value, kernel.value), kept

    def own_share(x: jax.Array, of_output: jax.Array) -> jax.Array:
        like = jnp.zeros(kernel_like.shape, kernel_like.dtype)
        return jax.linear_transpose(lambda kernel: convolve(x, kernel), like)(of_output)[0][None]

    on_each_device = own_share
    if split is not None:
        on_each_device = jax.shard_map(
            own_share, mesh=split.mesh, in_specs=split.spec, out_specs=split.spec, check_vma=False
        )

    def backward(kept: Any, of_output: Any) -> tuple[Any, Any]:
        (x, kernel), of_x, shares = kept, None, None
        if isinstance(of_output, SymbolicZero):
            return None, None
        if x is not None:  # Device by device, so that the input gradient doesn't wait for their sum.
            shares = on_each_device(x, of_output)
        if kernel is not None:
            # Only small arrays pass the barrier, so it keeps nothing from being fused into the convolutions.
            kernel, shares = jax.lax.optimization_barrier((kernel, shares))
            like = jax.ShapeDtypeStruct(x_like.shape, x_like.dtype)
            (of_x,) = jax.linear_transpose(lambda x: convolve(x, kernel), like)(of_output)
        return of_x, None if shares is None else jax.lax.reduce_sum(shares, (0,))

    ordered = jax.custom_vjp(lambda x, kernel: convolve(x, kernel))
    ordered.defvjp(forward, backward, symbolic_zeros=True)
    return ordered


@dataclass(frozen=True)
class Gathering:
    """FSDP for a program whose arguments are weights: each is gathered just before the operation that needs it whole.

    Left to itself, XLA gathers all weights at once, or the activations instead. Here a weight stays split while it is
    only cast, sliced, reshaped or handed to a scan or a call, so one layer's part is gathered, in the compute type.

    Attributes:
        axes: For each argument, the axis along which it is split, or None if it is whole.
        parts: Into how many slices a weight is split.
        along: Gives the sharding of an array that is split along an axis, or that is whole.
        in_turn: Holds a gather back until the operation's other inputs are there, so none overlaps with computation.
    """

    axes: Sequence[SplitAxis]
    parts: int
    along: Callable[[SplitAxis], NamedSharding]
    in_turn: bool

    def __call__(self, program: Program) -> Program:
        return self._follow(program, self.axes, recomputed=False, is_whole=True)[0]

    def _follow(
        self, program: Program, axes: Sequence[SplitAxis], recomputed: bool, is_whole: bool = False
    ) -> tuple[Program, list[SplitAxis]]:
        """Takes the split axis of each argument. Returns the edited program, and the split axis of each result."""
        equations: Equations = []
        latest: tuple[int, Equations] | None = None

        def rule(equation: Equation, given: list[SplitAxis]) -> list[SplitAxis]:
            nonlocal latest
            if all(axis is None for axis in given) or equation.primitive.name in _NEED_NO_GATHER:
                equations.append(equation)
            elif equation.primitive.name == "optimization_barrier":
                equations.append(equation)
                return given
            elif nest_of(equation) in (Nest.CALL, Nest.REMAT, Nest.SCAN):
                edited, left = self._enter(equation, given, recomputed)
                equations.extend(edited)
                latest = None
                return left
            elif nest_of(equation) is Nest.COND and given[0] is None:  # What a branch returns is whole to us.
                branches = [self._follow(block, given[1:], recomputed)[0] for block in blocks_of(equation)]
                equations.append(with_blocks(equation, branches))
                latest = None
            elif nest_of(equation) is Nest.WHILE:
                equations.extend(self._looped(equation, given))
                latest = None
            elif (axis := self._axis_after(equation, given)) is not None:
                equations.append(equation)
                return [axis]
            elif recomputed or equation.effects:
                equations.extend(self._gathered(equation, given))
            else:  # The backward pass gathers again, since keeping each layer's weights would keep the whole model.
                latest = len(equations), self._gathered(equation, given)
                equations.append(checkpointed(program, latest[1], equation.outvars, policy=_is_no_gather))
            return [None] * len(equation.outvars)

        left = evaluate(program, axes, rule, lambda *_: None)
        if is_whole and latest:  # The backward pass starts with the last layer, so its weight may as well stay.
            equations[latest[0] : latest[0] + 1] = latest[1]
        return with_equations(program, equations), left

    def _enter(self, call: Equation, given: list[SplitAxis], recomputed: bool) -> tuple[Equations, list[SplitAxis]]:
        (body,) = blocks_of(call)
        if nest_of(call) is not Nest.SCAN:
            body, left = self._follow(body, given, recomputed or nest_of(call) is Nest.REMAT)
            return [with_blocks(call, [body])], left
        shared, carried = parts_of_scan(call)

        def inside(place: int, axis: SplitAxis) -> SplitAxis:
            if place >= shared + carried:
                return axis - 1 if axis else None
            # A weight that every turn uses whole, as in an RNN, is gathered once, before the loop.
            uses = {
                each.primitive.name for each in body.eqns if any(x is bare(body).invars[place] for x in each.invars)
            }
            return axis if uses <= {"dynamic_slice", "scan"} else None

        entering = [inside(place, axis) for place, axis in enumerate(given)]
        before = [axis if inner is None else None for axis, inner in zip(given, entering, strict=True)]
        edited, left = self._follow(body, entering, recomputed=False)
        left = [None if axis is None else axis + (place >= carried) for place, axis in enumerate(left)]
        return self._gathered(with_blocks(call, [edited]), before), left

    def _looped(self, loop: Equation, given: list[SplitAxis]) -> Equations:
        """A `while_loop`, such as that of generation, gathers the weights that its body reads anew in each turn."""
        first = loop.params["cond_nconsts"]
        read = range(first, first + loop.params["body_nconsts"])
        entering = [axis if place in read else None for place, axis in enumerate(given)]
        body = self._follow(loop.params["body_jaxpr"], entering[first:], recomputed=True)[0]
        before = [None if place in read else axis for place, axis in enumerate(given)]
        return self._gathered(loop.replace(params=loop.params | {"body_jaxpr": body}), before)

    def _axis_after(self, equation: Equation, given: list[SplitAxis]) -> SplitAxis:
        """The split axis of the result, if each device can make its slice of that from its own."""
        if len(equation.outvars) != 1:
            return None
        name, params = primitive_of(equation), equation.params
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
            return next((at for at in same_start if new[at] % self.parts == 0), None)
        return None

    def _gathered(self, equation: Equation, given: list[SplitAxis]) -> Equations:
        """Lists a gather for each of the equation's split inputs, and then the equation on their results."""
        before, inputs = [], list(equation.invars)
        if self.in_turn and not equation.effects and any(axis is not None for axis in given):
            # JAX can't differentiate a branch's index, or a constant of a custom rule, that has passed a barrier.
            is_custom = nest_of(equation) is Nest.CUSTOM
            first = equation.params.get("num_consts", 0) if is_custom else nest_of(equation) is Nest.COND
            before.append(equation_of(lambda *arrays: jax.lax.optimization_barrier(arrays), inputs[first:], equation))
            for place, passed in enumerate(before[-1].outvars, first):
                if not is_custom or given[place] is not None:  # Traced again, a rule no longer counts its constants.
                    inputs[place] = passed
        for place, axis in enumerate(given):
            if axis is not None:
                before.append(equation_of(self._gather(axis, equation), [inputs[place]], equation))
                inputs[place] = before[-1].outvars[0]
        return [*before, equation.replace(invars=inputs)]

    def _gather(self, axis: int, user: Equation) -> Callable[[jax.Array], jax.Array]:
        """Makes a gather with a gradient rule of its own, since a plain constraint's would all-reduce whole arrays."""

        def in_slices(array: jax.Array) -> jax.Array:
            return jax.lax.with_sharding_constraint(array, self.along(axis))

        def whole(weight: jax.Array) -> jax.Array:
            return jax.lax.with_sharding_constraint(in_slices(weight), self.along(None))

        def backward(_: None, gradient: jax.Array) -> tuple[jax.Array]:
            if _has_groups_and_odd_rows(user, self.parts):
                gradient = jax.lax.with_sharding_constraint(gradient, self.along(None))
            return (in_slices(gradient),)

        gather = jax.custom_vjp(whole)
        gather.defvjp(lambda weight: (whole(weight), None), backward)
        return gather


def _has_groups_and_odd_rows(equation: Equation, parts: int) -> bool:
    """XLA would split such a convolution's kernel gradient within its groups, and abort the process."""
    if equation.primitive.name != "conv_general_dilated" or equation.params["feature_group_count"] == 1:
        return False
    return equation.invars[0].aval.shape[equation.params["dimension_numbers"].lhs_spec[0]] % parts != 0


def _is_no_gather(primitive: Any, *_: Any, **__: Any) -> bool:
    """The policy that keeps all but gathered weights. A frozen weight's gather is still one custom call here."""
    return primitive.name not in ("sharding_constraint", "optimization_barrier", "custom_vjp_call", "call_hi_primitive")
