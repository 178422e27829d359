"""Runs a function that was written for one lane on all of them, each device its own in turn.

A loop and not a `vmap`, since XLA picks its kernels by shape.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util
from jax.sharding import AxisType, Mesh, PartitionSpec

from jaxpar._errors import InputError
from jaxpar._trees import PyTree
from jaxpar.parallel._batch import Batch, layout_of
from jaxpar.parallel._exact._flat import StandIn, Values, flat_program
from jaxpar.parallel._exact._sealing import hidden, hidden_zero, sealed, zeros_for
from jaxpar.parallel._exact._stages import (
    Equations,
    Stage,
    differing_in,
    differing_results,
    is_lane_number,
    parts_of_scan,
    stages_of,
)
from jaxpar.parallel._exact._sums import Crossing, Fold
from jaxpar.parallel._programs import bare, used_only_as, variables


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Each:
    """A value that differs from lane to lane: `[turns, ...]`, for this device's lanes. Any other is a plain array."""

    by_turn: jax.Array


def over_lanes(
    fn: Callable[[PyTree, Batch], PyTree], mesh: Mesh, stand_in: StandIn, per_row: bool, shared: PyTree, batch: Batch
) -> PyTree:
    """`fn(shared, one lane's batch)`, whose result is the same in all lanes or, if `per_row`, split like the batch."""
    layout = layout_of(batch).by_lane
    lanes, rows = layout.devices, jax.tree.leaves(batch)
    one_lane = jax.tree.map(lambda x: _like(x, (layout.device_slots, *x.shape[1:])), batch)
    inputs = jax.tree.map(lambda x: _like(x, x.shape), shared), dataclasses.replace(one_lane, _layout=layout)
    inside = mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))
    with jax.sharding.use_abstract_mesh(inside):  # As in the `shard_map` below.
        jaxpr, constants, structure = flat_program(fn, inputs, stand_in, lanes)
    whole = jax.tree.leaves(shared)

    def on_one_device(whole: list[jax.Array], rows: list[jax.Array], marks: jax.Array) -> list[jax.Array]:
        crossing = Crossing(lanes, mesh.size, mesh.axis_names, hidden_zero(marks[0]))
        each = [_Each(x.reshape(crossing.turns, layout.device_slots, *x.shape[1:])) for x in rows]
        results = _run(jaxpr, [*hidden(constants, crossing.zero), *whole, *each], crossing)
        if per_row:
            return [jax.lax.collapse(_by_turn(x, crossing), 0, 2) for x in results]
        # A result that was computed in each lane is the same in all, so the first lane's serves.
        return [crossing.of_all_lanes(x.by_turn)[0] if isinstance(x, _Each) else jnp.asarray(x) for x in results]

    jaxpr, whole = _narrowed(jaxpr, whole, len(constants))
    split = PartitionSpec(mesh.axis_names)
    results = jax.shard_map(
        on_one_device,
        mesh=mesh,
        in_specs=(PartitionSpec(), split, split),
        out_specs=split if per_row else PartitionSpec(),
        check_vma=False,
    )(whole, rows, batch._marks)
    return jax.tree.unflatten(structure, results)


def _like(x: Any, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, x.dtype, weak_type=jax.typeof(x).weak_type)


def _narrowed(jaxpr: Any, whole: list[jax.Array], first: int) -> tuple[Any, list[jax.Array]]:
    """A weight that is only ever cast to 16 bits is cast once for all lanes, and before "fsdp" gathers it."""
    whole, arguments, casts = list(whole), list(jaxpr.invars), []
    read = set(variables(atom for equation in jaxpr.eqns for atom in equation.invars))
    for dtype in (jnp.bfloat16, jnp.float16):
        for at, is_cast in enumerate(used_only_as(jaxpr, dtype)[first : first + len(whole)]):
            wide = arguments[first + at]
            if is_cast and wide in read and wide.aval.dtype == jnp.float32:
                whole[at], arguments[first + at] = whole[at].astype(dtype), core.Var(wide.aval.update(dtype=dtype))
                (cast,) = jax.make_jaxpr(lambda x: x.astype(jnp.float32))(jax.ShapeDtypeStruct((), dtype)).eqns
                casts.append(cast.replace(invars=[arguments[first + at]], outvars=[wide]))
    return jaxpr.replace(invars=arguments, eqns=[*casts, *jaxpr.eqns]), whole


def _run(jaxpr: Any, arguments: Sequence[Any], crossing: Crossing) -> list[Any]:
    values = Values(zip(jaxpr.invars, arguments, strict=True))
    values.update({each.outvars[0]: _Each(crossing.lane_numbers()) for each in jaxpr.eqns if is_lane_number(each)})
    differing = differing_in(jaxpr, _which_differ(arguments))
    for stage in stages_of(jaxpr, differing, crossing.lanes):
        _in_turn(stage, values, differing, crossing)
        for sums in _by_type([each for each in stage.meetings if each.primitive.name == "psum"]):
            parts = [_by_turn(part, crossing) for part in values.of([each.invars[0] for each in sums])]
            values.set([each.outvars[0] for each in sums], crossing.small_sums(parts))
        for meeting in stage.meetings:
            if meeting.primitive.name != "psum":
                values.set(meeting.outvars, _met(meeting, values.of(meeting.invars), crossing))
    return values.of(jaxpr.outvars)


def _in_turn(stage: Stage, values: Values, differing: set[core.Var], crossing: Crossing) -> None:
    """Runs the stage's piece for each of this device's lanes, and its large sums."""
    piece, groups = stage.piece, _by_type(stage.folded)
    folds = [Fold(crossing, [x.outvars[0].aval.shape for x in sums], sums[0].outvars[0].aval.dtype) for sums in groups]
    read = variables([*piece.invars, *(each.invars[0] for each in stage.folded)])
    stacked = [variable for variable in read if isinstance(values.get(variable), _Each)]
    common, own = ([x for x in stage.kept if (x in differing) == differs] for differs in (False, True))

    def one_lane(carry: Any, turn_and_inputs: Any) -> tuple[Any, list[jax.Array]]:
        turn, inputs = turn_and_inputs
        lane = Values(values)
        lane.set(stacked, inputs)
        if piece.eqns:
            lane.set(piece.outvars, sealed(piece, lane.of(piece.invars), crossing.zero))
        totals = [
            fold.add(total, lane.of([each.invars[0] for each in sums]), turn)
            for fold, total, sums in zip(folds, carry[0], groups, strict=True)
        ]
        return (totals, lane.of(common)), lane.of(own)

    first = [fold.start() for fold in folds], list(map(zeros_for, common))
    if stacked or folds:
        inputs = jnp.arange(crossing.turns), [values[variable].by_turn for variable in stacked]
        (totals, results), by_turn = jax.lax.scan(one_lane, first, inputs)
    else:
        (totals, results), by_turn = one_lane(first, (0, []))
    values.set(common, results)
    values.set(own, list(map(_Each, by_turn)))
    for fold, total, sums in zip(folds, totals, groups, strict=True):
        values.set([each.outvars[0] for each in sums], fold.finish(total))


def _met(meeting: Any, inputs: list[Any], crossing: Crossing) -> list[Any]:
    name, params = meeting.primitive.name, meeting.params
    if name == "scan":
        return _scanned(meeting, inputs, crossing)
    if name == "cond" and not isinstance(inputs[0], _Each):
        differ = differing_results(meeting, _which_differ(inputs))

        def branch(body: Any, *inputs: Any) -> list[Any]:
            return _as_wanted(_run(bare(body), inputs, crossing), differ, crossing)

        return jax.lax.switch(inputs[0], [functools.partial(branch, body) for body in params["branches"]], *inputs[1:])
    if name == "pmax":
        return [crossing.of_all_lanes(_by_turn(inputs[0], crossing)).max(0)]
    if name == "all_gather":
        gathered = crossing.of_all_lanes(_by_turn(inputs[0], crossing))
        return [jnp.moveaxis(gathered, 0, params["all_gather_dimension"]).reshape(meeting.outvars[0].aval.shape)]
    what = {"while": "a while_loop", "cond": "a cond whose condition depends on the rows"}.get(name, name)
    raise InputError(
        f"exact= can't run a batch norm, ctx.sum, ctx.mean or ctx.gather inside {what} "
        f"({source_info_util.summarize(meeting.source_info)}), since all lanes must reach it together. Move it out, "
        "or use a scan of fixed length or jnp.where."
    )


def _scanned(scan: Any, inputs: list[Any], crossing: Crossing) -> list[Any]:
    """The loop stays outside, and all lanes take each of its turns together."""
    shared, carried = parts_of_scan(scan)
    differ = differing_results(scan, _which_differ(inputs))

    def swapped(values: Sequence[Any]) -> list[Any]:
        return [_Each(x.by_turn.swapaxes(0, 1)) if isinstance(x, _Each) else x for x in values]

    def body(carry: list[Any], own: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _run(bare(scan.params["jaxpr"]), [*inputs[:shared], *carry, *own], crossing)
        results = _as_wanted(results, differ, crossing)
        return results[:carried], results[carried:]

    first = _as_wanted(inputs[shared : shared + carried], differ, crossing)
    options = {name: scan.params[name] for name in ("length", "reverse")}
    last, stacked = jax.lax.scan(body, first, swapped(inputs[shared + carried :]), **options)
    return [*last, *swapped(stacked)]


def _which_differ(values: Sequence[Any]) -> list[bool]:
    return [isinstance(value, _Each) for value in values]


def _by_turn(value: Any, crossing: Crossing) -> jax.Array:
    return value.by_turn if isinstance(value, _Each) else jax.lax.broadcast(value, (crossing.turns,))


def _as_wanted(values: Sequence[Any], differ: Sequence[bool], crossing: Crossing) -> list[Any]:
    return [_Each(_by_turn(x, crossing)) if differs else x for x, differs in zip(values, differ, strict=False)]


def _by_type(sums: Equations) -> list[Equations]:
    groups: dict[Any, Equations] = {}
    for each in sums:
        groups.setdefault(each.outvars[0].aval.dtype, []).append(each)
    return list(groups.values())
