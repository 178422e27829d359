"""Runs a function of one lane on all lanes, and adds them up in an order that depends on their numbers alone.

A device runs lane `turn * devices + device` in each turn of a loop, since a `vmap` would get other kernels. If the
devices don't divide the lanes, the last turn has spare ones, which count for nothing.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, PartitionSpec

from jaxpar import _jaxpr
from jaxpar._errors import InputError, users_line
from jaxpar._jaxpr import Across, Equation, Nest, Program, Values, Variable, primitives, programs, variables
from jaxpar._trees import PyTree
from jaxpar.exact._sealing import across_lanes, flat_program, hidden, pinned, sealed, zeros_for
from jaxpar.exact._slices import Slices, Split, hidden_zero, made_whole
from jaxpar.exact._stages import Equations, Stage, differing_in, differing_results, stages_of
from jaxpar.parallel import Batch, layout_of, sum_type

_UNROLLED = 16


@dataclass(frozen=True)
class Lanes:
    """The lanes as one device's program sees them, inside a `shard_map` over the mesh of `slices`."""

    count: int
    slices: Slices
    zero: jax.Array

    @property
    def devices(self) -> int:
        return self.slices.mesh.size

    @property
    def axes(self) -> tuple[str, ...]:
        return self.slices.mesh.axis_names

    @property
    def turns(self) -> int:
        return -(-self.count // self.devices)

    def lane_numbers(self) -> jax.Array:
        return jnp.arange(self.turns, dtype=jnp.int32) * self.devices + jax.lax.axis_index(self.axes)

    def of_all_lanes(self, own: jax.Array) -> jax.Array:
        """Gathers this device's `[turns, ...]` into `[lanes, ...]`."""
        by_turn = jax.lax.all_gather(own, self.axes, axis=1) if self.devices > 1 else own
        return by_turn.reshape(self.turns * self.devices, *own.shape[1:])[: self.count]

    def small_sums(self, owns: Sequence[jax.Array]) -> list[jax.Array]:
        """Adds up arrays `[turns, ...]` of one type. Each device gathers all parts at once, and adds them in a tree."""
        parts = self.of_all_lanes(jnp.concatenate([own.reshape(self.turns, -1) for own in owns], 1))
        parts = parts.astype(_wide(parts.dtype))
        while (half := len(parts) // 2) > 0:
            parts = jnp.concatenate([parts[:half] + parts[half : 2 * half], parts[2 * half :]])
        return _taken_apart(self.rounded(parts[0], owns[0].dtype), [own.shape[1:] for own in owns])

    def rounded(self, total: jax.Array, dtype: Any) -> jax.Array:
        return total if total.dtype == dtype else pinned(total.astype(dtype), self.zero)


@dataclass(frozen=True)
class Fold:
    """Large sums of arrays of one type, lane after lane, so that a device holds the parts of one lane at a time.

    Each device adds up one slice of everything. With one turn, that moves the bytes of a ring all-reduce.
    """

    lanes: Lanes
    shapes: Sequence[tuple[int, ...]]
    dtype: Any

    def start(self) -> list[jax.Array]:
        size = -(-sum(int(np.prod(shape)) for shape in self.shapes) // self.lanes.devices)
        return [self._nothing(shape) for shape in (self.shapes if self.lanes.devices == 1 else [(size,)])]

    def add(self, totals: list[jax.Array], parts: Sequence[jax.Array], turn: jax.Array) -> list[jax.Array]:
        lanes, devices = self.lanes.count, self.lanes.devices
        if devices == 1:
            return [total + part.astype(total.dtype) for total, part in zip(totals, parts, strict=True)]
        spare = jnp.zeros(totals[0].size * devices - sum(part.size for part in parts), self.dtype)
        joined = jnp.concatenate([*(part.ravel() for part in parts), spare]).reshape(devices, -1)
        slices = jax.lax.all_to_all(joined, self.lanes.axes, 0, 0, tiled=True)

        def add_one(device: jax.Array | int, total: jax.Array) -> jax.Array:
            part = jax.lax.dynamic_index_in_dim(slices, device, keepdims=False).astype(total.dtype)
            return total + (
                jnp.where(turn * devices + device < lanes, part, self._nothing(())) if lanes % devices else part
            )

        if devices <= _UNROLLED:
            return [functools.reduce(lambda total, device: add_one(device, total), range(devices), totals[0])]
        return [jax.lax.fori_loop(0, devices, add_one, totals[0], unroll=_UNROLLED)]

    def finish(self, totals: list[jax.Array]) -> list[jax.Array]:
        totals = [self.lanes.rounded(total, self.dtype) for total in totals]
        if self.lanes.devices == 1:
            return totals
        return _taken_apart(jax.lax.all_gather(totals[0], self.lanes.axes, tiled=True), self.shapes)

    def _nothing(self, shape: tuple[int, ...]) -> jax.Array:
        """A sum starts at minus zero, which changes no number. Plus zero would, unless XLA happened to drop it."""
        return jnp.full(shape, -np.zeros((), _wide(self.dtype)))


def _wide(dtype: Any) -> Any:
    return sum_type(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype


def _taken_apart(joined: jax.Array, shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    pieces = jnp.split(joined, np.cumsum([int(np.prod(shape)) for shape in shapes]))
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=False)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Each:
    """A value that differs from lane to lane: `[turns, ...]`, for this device's lanes. Any other is a plain array."""

    by_turn: jax.Array


def over_lanes(
    fn: Callable[[PyTree, Batch], PyTree], slices: Slices, platform: str, per_row: bool, shared: PyTree, batch: Batch
) -> PyTree:
    """Runs `fn(shared, one lane's batch)`. Its result must be the same in all lanes, unless it is `per_row`."""
    layout, mesh = layout_of(batch).by_lane, slices.mesh
    rows = jax.tree.leaves(batch)
    one_lane = jax.tree.map(lambda x: _like(x, (layout.device_slots, *x.shape[1:])), batch)
    inputs = jax.tree.map(lambda x: _like(x, x.shape), shared), dataclasses.replace(one_lane, _layout=layout)
    inside = mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))
    with jax.sharding.use_abstract_mesh(inside):  # As in the `shard_map` below.
        jaxpr, constants, structure = flat_program(fn, inputs, platform, layout.devices)
    whole = jax.tree.leaves(shared)

    def as_shared(x: Any, like: Any, lanes: Lanes) -> jax.Array:
        if isinstance(x, Split) and slices.has(like):
            return x.own
        # A result that was computed in each lane is the same in all, so the first lane's serves.
        x = lanes.of_all_lanes(x.by_turn)[0] if isinstance(x, _Each) else jnp.asarray(x)
        return slices.own_slice(x) if slices.has(like) else x

    def on_one_device(own: list[jax.Array], rows: list[jax.Array], marks: jax.Array) -> list[jax.Array]:
        lanes = Lanes(layout.devices, slices, hidden_zero(marks[0]))
        weights = [slices.of_own(x, like.shape) if slices.has(like) else x for x, like in zip(own, whole, strict=True)]
        each = [_Each(x.reshape(lanes.turns, layout.device_slots, *x.shape[1:])) for x in rows]
        results = _run(jaxpr, [*hidden(constants, lanes.zero), *weights, *each], lanes)
        if per_row:
            return [jax.lax.collapse(_by_turn(x, lanes), 0, 2) for x in made_whole(results)]
        return [as_shared(x, result.aval, lanes) for x, result in zip(results, jaxpr.outvars, strict=True)]

    # A weight is cast to 16 bits once for all lanes, and before "fsdp" gathers it.
    jaxpr, whole = _jaxpr.cast_early(jaxpr, whole, len(constants))
    split = PartitionSpec(mesh.axis_names)
    results = jax.shard_map(
        on_one_device,
        mesh=mesh,
        in_specs=(list(map(slices.spec, whole)), split, split),
        out_specs=split if per_row else [slices.spec(result.aval) for result in jaxpr.outvars],
        check_vma=False,
    )(whole, rows, batch._marks)
    return jax.tree.unflatten(structure, results)


def _like(x: Any, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, x.dtype, weak_type=jax.typeof(x).weak_type)


def _run(jaxpr: Program, arguments: Sequence[Any], lanes: Lanes) -> list[Any]:
    values = Values(zip(jaxpr.invars, arguments, strict=True))
    numbers = [each.outvars[0] for each in jaxpr.eqns if across_lanes(each) is Across.INDEX]
    values.update({number: _Each(lanes.lane_numbers()) for number in numbers})
    differing = differing_in(jaxpr, _which_differ(arguments))
    for stage in stages_of(jaxpr, differing, lanes.count):
        _in_turn(stage, values, differing, lanes)
        for sums in _by_type([each for each in stage.meetings if across_lanes(each) is Across.SUM]):
            parts = [_by_turn(part, lanes) for part in made_whole(values.of([each.invars[0] for each in sums]))]
            values.set([each.outvars[0] for each in sums], lanes.small_sums(parts))
        for meeting in stage.meetings:
            if across_lanes(meeting) is not Across.SUM:
                values.set(meeting.outvars, _met(meeting, made_whole(values.of(meeting.invars)), lanes))
    return values.of(jaxpr.outvars)


def _in_turn(stage: Stage, values: Values, differing: set[Variable], lanes: Lanes) -> None:
    """Runs the stage's piece for each of this device's lanes, and its large sums."""
    slices, made = lanes.slices, {x for equation in stage.piece.eqns for x in equation.outvars} & differing
    # The gradient of a split weight is added up inside the piece, so that no device holds them all.
    parts = (each.invars[0] for each in stage.folded)
    sent = {
        x: Fold(lanes, [x.aval.shape], x.aval.dtype) for x in variables(parts) if x in made and slices.may_deal(x.aval)
    }
    groups = _by_type([each for each in stage.folded if not sent.keys() & variables(each.invars)])
    folds = [Fold(lanes, [x.outvars[0].aval.shape for x in sums], sums[0].outvars[0].aval.dtype) for sums in groups]
    piece = stage.piece.replace(outvars=[x for x in stage.piece.outvars if x not in sent or x in stage.kept])
    read = variables([*piece.invars, *(each.invars[0] for each in stage.folded)])
    stacked = [variable for variable in read if isinstance(values.get(variable), _Each)]
    common, own = ([x for x in stage.kept if (x in differing) == differs] for differs in (False, True))

    def one_lane(carry: Any, turn_and_inputs: Any) -> tuple[Any, list[jax.Array]]:
        (totals, shares, _), (turn, inputs) = carry, turn_and_inputs
        lane = Values(values)
        lane.set(stacked, inputs)

        def run(inputs: list[Any]) -> list[jax.Array]:
            added = dict(zip(sent, shares, strict=True))

            def send(variable: Variable, part: jax.Array) -> jax.Array | None:
                if variable in sent:
                    (total,) = sent[variable].add([added[variable]], [slices.dealt(part)], turn)
                    added[variable] = jax.lax.optimization_barrier(total)
                return added.get(variable)

            return [*slices.run(piece, inputs, send), *added.values()]

        if piece.eqns:
            results = sealed(run, lane.of(piece.invars), [*(x.aval for x in piece.outvars), *shares], lanes.zero)
            lane.set(piece.outvars, results[: len(piece.outvars)])
            shares = results[len(piece.outvars) :]
        totals = [
            fold.add(total, made_whole(lane.of([each.invars[0] for each in sums])), turn)
            for fold, total, sums in zip(folds, totals, groups, strict=True)
        ]
        return (totals, shares, lane.of(common)), lane.of(own)

    first = [fold.start() for fold in folds], [fold.start()[0] for fold in sent.values()], list(map(zeros_for, common))
    if stacked or stage.folded:
        inputs = jnp.arange(lanes.turns), [values[variable].by_turn for variable in stacked]
        (totals, shares, results), by_turn = jax.lax.scan(one_lane, first, inputs)
    else:
        (totals, shares, results), by_turn = one_lane(first, (0, []))
    values.set(common, results)
    values.set(own, list(map(_Each, by_turn)))
    for fold, total, sums in zip(folds, totals, groups, strict=True):
        values.set([each.outvars[0] for each in sums], fold.finish(total))
    added = {
        x: slices.of_share(lanes.rounded(share, x.aval.dtype), x.aval.shape)
        for x, share in zip(sent, shares, strict=True)
    }
    values.update({each.outvars[0]: added[x] for each in stage.folded for x in variables(each.invars) if x in added})


def _met(meeting: Equation, inputs: list[Any], lanes: Lanes) -> list[Any]:
    """The results of a meeting that isn't a sum. All lanes take a branch, or each turn of a scan, together."""
    nest, differ = programs.nest_of(meeting), differing_results(meeting, _which_differ(inputs))

    def run(block: Program, inputs: list[Any]) -> list[Any]:
        return _as_wanted(made_whole(_run(programs.bare(block), inputs, lanes)), differ, lanes)

    def swapped(values: Sequence[Any]) -> list[Any]:
        return [_Each(x.by_turn.swapaxes(0, 1)) if isinstance(x, _Each) else x for x in values]

    if nest is Nest.SCAN:
        shared, carried = programs.parts_of_scan(meeting)
        first = _as_wanted(inputs[shared : shared + carried], differ, lanes)
        inputs = [*inputs[:shared], *first, *swapped(inputs[shared + carried :])]
        results = programs.call_again(meeting, inputs, run, unroll=1)
        return [*results[:carried], *swapped(results[carried:])]
    if nest is Nest.COND and not isinstance(inputs[0], _Each):
        return programs.call_again(meeting, inputs, run)
    if across_lanes(meeting) is Across.MAX:
        return [lanes.of_all_lanes(_by_turn(inputs[0], lanes)).max(0)]
    if across_lanes(meeting) is Across.GATHER:
        gathered = lanes.of_all_lanes(_by_turn(inputs[0], lanes))
        return [jnp.moveaxis(gathered, 0, primitives.dimension_of(meeting)).reshape(meeting.outvars[0].aval.shape)]
    what: dict[Any, str] = {Nest.WHILE: "a while_loop", Nest.COND: "a cond whose condition depends on the rows"}
    raise InputError(
        f"exact= can't run a batch norm, ctx.sum, ctx.mean or ctx.gather inside {what.get(nest, 'the operation')} at "
        f"{users_line(programs.frames_of([meeting]))}, since all lanes must reach it together. Move it out, or use a "
        "scan of fixed length or jnp.where."
    )


def _which_differ(values: Sequence[Any]) -> list[bool]:
    return [isinstance(value, _Each) for value in values]


def _by_turn(value: Any, lanes: Lanes) -> jax.Array:
    return value.by_turn if isinstance(value, _Each) else jax.lax.broadcast(value, (lanes.turns,))


def _as_wanted(values: Sequence[Any], differ: Sequence[bool], lanes: Lanes) -> list[Any]:
    return [_Each(_by_turn(x, lanes)) if differs else x for x, differs in zip(values, differ, strict=False)]


def _by_type(sums: Equations) -> list[Equations]:
    groups: dict[Any, Equations] = {}
    for each in sums:
        groups.setdefault(each.outvars[0].aval.dtype, []).append(each)
    return list(groups.values())
