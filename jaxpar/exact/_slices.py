"""Split weights in an exact step: each is gathered where it is used, and its gradient leaves as soon as it is there.

The traced program is that of whole weights, since any edit might change its bits. Here it only gets its arrays later.
A gather isn't tied to the product before it, since one more reader of a product can change how XLA rounds it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxpar._jaxpr import Equation, Program, Variable, primitives, programs

_SMALLEST = 2**12  # Smaller weights enter a step whole. A late gather of one has been seen to change bits.
Send = Callable[[Variable, jax.Array], jax.Array | None]
"""Is shown each array that a piece computes. If that is a gradient, it returns the sum that it has added it to."""


def hidden_zero(integer: jax.Array) -> jax.Array:
    """Makes a zero from any integer that is known only at run time. A square leaves 0 or 1 when it is divided by 4."""
    return (integer * integer) & 2


@dataclass(frozen=True)
class Split:
    """Stands for an array that `whole` makes from the slices `own`."""

    own: jax.Array
    whole: Callable[[jax.Array], jax.Array]

    def then(self, fn: Callable[[jax.Array], jax.Array]) -> "Split":
        """Stands for `fn` of this array, which is computed anew for each reader."""
        return Split(self.own, lambda own: fn(self.whole(own)))


@dataclass(frozen=True)
class Slices:
    """How a model's arrays are split over the last axis of a mesh.

    Attributes:
        axes: For the shape of each split weight, its axis. Any other array of that shape is taken to lie alike.
    """

    mesh: Mesh
    axes: Mapping[tuple[int, ...], int]

    def has(self, x: Any) -> bool:
        is_large = len(x.shape) > 1 and math.prod(x.shape) >= _SMALLEST
        return is_large and tuple(x.shape) in self.axes and jnp.issubdtype(x.dtype, jnp.floating)

    def spec(self, x: Any) -> PartitionSpec:
        return PartitionSpec(*[None] * self.axes[x.shape], self.mesh.axis_names[-1]) if self.has(x) else PartitionSpec()

    def of_global(self, x: jax.Array) -> Split:
        """For an array outside `shard_map`."""
        layouts = [NamedSharding(self.mesh, spec) for spec in (self.spec(x), PartitionSpec())]
        constrain = jax.lax.with_sharding_constraint
        return Split(x, lambda own: _opaque(constrain(constrain(own, layouts[0]), layouts[1])))

    def of_own(self, own: jax.Array, shape: tuple[int, ...]) -> Split:
        """For a device's slice of an array of this shape, inside `shard_map`."""
        name, axis = self.mesh.axis_names[-1], self.axes[shape]
        return Split(own, lambda own: _opaque(jax.lax.all_gather(own, name, axis=axis, tiled=True)))

    def own_slice(self, x: jax.Array) -> jax.Array:
        axis, place = self.axes[x.shape], jax.lax.axis_index(self.mesh.axis_names[-1])
        size = x.shape[axis] // self.mesh.axis_sizes[-1]
        return jax.lax.dynamic_slice_in_dim(x, place * size, size, axis)

    def may_deal(self, x: Any) -> bool:
        return self.has(x) and math.prod(x.shape) % self.mesh.size == 0

    def dealt(self, x: jax.Array) -> jax.Array:
        """A vector of its entries, of which each device's share is a part of that device's own slice."""
        parts = self.mesh.axis_sizes[-1]
        by_slice = jnp.stack(jnp.split(_opaque(x), parts, self.axes[x.shape]))
        return by_slice.reshape(parts, self.mesh.size // parts, -1).swapaxes(0, 1).ravel()

    def of_share(self, share: jax.Array, shape: tuple[int, ...]) -> Split:
        """The inverse of `dealt`, from this device's share."""
        own = jax.lax.all_gather(share, self.mesh.axis_names[0], tiled=True) if len(self.mesh.shape) > 1 else share
        return self.of_own(own.reshape([-1 if at == self.axes[shape] else x for at, x in enumerate(shape)]), shape)

    def run(self, program: Program, inputs: Sequence[Any], send: Send | None = None) -> list[jax.Array]:
        """Runs a lane's piece on arrays and `Split`s or, with no `send`, a part of the optimizer, such as a norm.

        A gather waits for what `send` has last returned, or for the last norm. Left to itself, XLA would start all
        gathers at once, and add up all gradients at the end.
        """
        awaited: list[jax.Array] = []

        def rule(equation: Equation, given: list[Any]) -> list[Any]:
            split, *others = {id(x): x for x in given if isinstance(x, Split)}.values() or [None]
            if split and not others and (primitives.is_view(equation) or (not send and primitives.rounds(equation))):
                return [split.then(lambda x: programs.bound(equation, [x if y is split else y for y in given])[0])]
            results = programs.bound(equation, made_whole(given, *awaited[-1:]))
            if send:
                awaited.extend(x for x in map(send, equation.outvars, results) if x is not None)
            elif split and primitives.is_total(equation):
                awaited.extend(results)
            return results

        return made_whole(programs.evaluate(_with_views_early(program) if self.axes else program, inputs, rule))


def made_whole(values: Sequence[Any], after: jax.Array | None = None) -> list[Any]:
    """The barrier keeps XLA from merging a gather with an earlier one, whose result it would have to keep."""
    splits = {id(x): x for x in values if isinstance(x, Split)}
    if splits and after is not None:  # A barrier is dropped before the work is ordered.
        is_there = hidden_zero((after.ravel()[0] != 0).astype(jnp.int32)) == 0
        splits = {key: Split(jnp.where(is_there, x.own, 0), x.whole) for key, x in splits.items()}
    whole = {key: x.whole(jax.lax.optimization_barrier(x.own)) for key, x in splits.items()}
    return [whole.get(id(x), x) for x in values]


def _with_views_early(program: Program) -> Program:
    """Moves each cast to right after its input. JAX leaves those of the gradients until the backward pass has ended."""
    places: dict[Variable, int] = {}
    for place, equation in enumerate(program.eqns):
        source = programs.variables(equation.invars) if primitives.is_view(equation) else []
        places |= dict.fromkeys(equation.outvars, places.get(source[0], place) if source else place)
    order = sorted(enumerate(program.eqns), key=lambda x: places[x[1].outvars[0]] if x[1].outvars else x[0])
    return programs.with_equations(program, [equation for _, equation in order])


def _opaque(x: jax.Array) -> jax.Array:
    """As a vector behind a barrier, an array has the layout that it has as the argument or the result of a piece."""
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)
