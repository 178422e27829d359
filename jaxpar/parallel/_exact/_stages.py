"""Cuts one lane's program wherever the lanes meet, as in a batch norm. The cuts never depend on the topology."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from jaxpar.parallel._exact._flat import names_lanes
from jaxpar.parallel._programs import bare, variables

Equations = list[Any]

_MOST_GATHERED_BYTES = 2**20
# Not `eq`: the gradient of a maximum finds it by equality, so its input must never be rounded anew.
_CHEAP = {"add", "add_any", "sub", "mul", "neg", "max", "min", "gt", "ge", "lt", "le", "select_n", "iota", "copy"}
_CHEAP |= {"broadcast_in_dim", "reshape", "squeeze", "transpose", "pad", "convert_element_type", "stop_gradient"}


@dataclass
class Stage:
    """What each lane computes alone, and the meetings that follow.

    Attributes:
        piece: A jaxpr whose arguments and results are variables of the whole program.
        folded: Large sums, to which each lane adds its part at once, so that the parts aren't all kept.
        meetings: The other collectives, and the loops and branches that hold some.
        kept: The results of `piece` that are needed after the last lane has run it.
    """

    own: Equations = field(default_factory=list)
    meetings: Equations = field(default_factory=list)
    folded: Equations = field(default_factory=list)
    kept: dict[core.Var, None] = field(default_factory=dict)
    piece: Any = None


def stages_of(jaxpr: Any, differing: set[core.Var], lanes: int) -> list[Stage]:
    """`differing` has the variables whose values depend on the lane."""
    equations = [each for each in jaxpr.eqns if not is_lane_number(each)]
    early = _needing_no_weights(jaxpr, equations, differing)
    stages = [*_cut([x for x in equations if id(x) in early]), *_cut([x for x in equations if id(x) not in early])]
    home = {variable: stage for stage in stages for equation in stage.own for variable in equation.outvars}
    redone = _cheap_to_redo(equations)

    def keep(wanted: Iterable[Any]) -> None:
        for variable in variables(wanted):
            if variable in home:
                home[variable].kept[variable] = None

    keep(jaxpr.outvars)
    for stage in reversed(stages):
        stage.folded, stage.meetings = _large_sums_apart(stage.meetings, lanes)
        parts = variables(each.invars[0] for each in stage.folded)
        keep(atom for each in stage.meetings for atom in each.invars)
        keep(part for part in parts if home.get(part) is not stage)
        results = variables([*stage.kept, *(part for part in parts if home.get(part) is stage)])
        stage.piece = _piece(jaxpr, stage.own, results, redone)
        keep(stage.piece.invars)
    return stages


def is_lane_number(equation: core.JaxprEqn) -> bool:
    return equation.primitive.name == "axis_index" and names_lanes(equation)


def differing_in(jaxpr: Any, arguments: Sequence[bool]) -> set[core.Var]:
    """The variables that may differ from lane to lane, given which arguments do."""
    found = {variable for variable, differs in zip(jaxpr.invars, arguments, strict=True) if differs}
    for equation in jaxpr.eqns:
        given = [isinstance(atom, core.Var) and atom in found for atom in equation.invars]
        results = differing_results(equation, given)
        found.update(variable for variable, differs in zip(equation.outvars, results, strict=True) if differs)
    return found


def differing_results(equation: Any, given: list[bool]) -> list[bool]:
    def of_body(body: Any, arguments: list[bool]) -> list[bool]:
        found = differing_in(bare(body), arguments)
        return [isinstance(atom, core.Var) and atom in found for atom in bare(body).outvars]

    name = equation.primitive.name
    if not names_lanes(equation):
        return [any(given)] * len(equation.outvars)
    if name == "cond":
        return [any(each) for each in zip(*(of_body(x, given[1:]) for x in equation.params["branches"]), strict=True)]
    if name != "scan":
        return [name == "axis_index"] * len(equation.outvars)
    shared, carried = parts_of_scan(equation)
    while True:
        results = of_body(equation.params["jaxpr"], given)
        carry = [was or now for was, now in zip(given[shared : shared + carried], results, strict=False)]
        if carry == given[shared : shared + carried]:
            return carry + results[carried:]
        given = given[:shared] + carry + given[shared + carried :]


def parts_of_scan(scan: Any) -> tuple[int, int]:
    """How many of its arguments all turns share, and how many they carry. JAX's versions store that differently."""

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(x.aval.ndim == y.aval.ndim for x, y in zip(outer, inner, strict=True))

    body = bare(scan.params["jaxpr"])
    carried = unstacked(scan.outvars, body.outvars)
    return unstacked(scan.invars, body.invars) - carried, carried


def part_of(jaxpr: Any, equations: Equations, results: Sequence[core.Var]) -> Any:
    """A jaxpr of these equations, whose arguments are whatever they read from the others."""
    made = {variable for equation in equations for variable in equation.outvars}
    inputs = [x for x in variables(atom for equation in equations for atom in equation.invars) if x not in made]
    effects = {effect for equation in equations for effect in equation.effects}
    return core.Jaxpr([], inputs, list(results), equations, effects, jaxpr.debug_info.with_unknown_names())


def _needing_no_weights(jaxpr: Any, equations: Equations, differing: set[core.Var]) -> set[int]:
    """Meetings such as the count of real rows, and what leads to them.

    They go first. A model with no batch norm then runs forwards and backwards in one piece, and a device holds the
    activations of one lane at a time.
    """
    weighted = {x for x in jaxpr.invars if x not in differing and jnp.issubdtype(x.aval.dtype, jnp.inexact)}
    for equation in equations:
        if not weighted.isdisjoint(variables(equation.invars)):
            weighted.update(equation.outvars)
    needed: set[core.Var] = set()
    early = set()
    for equation in reversed(equations):
        if not needed.isdisjoint(equation.outvars) or (
            names_lanes(equation) and weighted.isdisjoint(variables(equation.invars))
        ):
            early.add(id(equation))
            needed.update(variables(equation.invars))
    return early


def _cut(equations: Equations) -> list[Stage]:
    """A stage goes on until something needs the result of one of its meetings."""
    stages = [Stage()]
    awaited: set[core.Var] = set()
    for equation in equations:
        if not awaited.isdisjoint(variables(equation.invars)):
            stages.append(Stage())
            awaited = set()
        if names_lanes(equation):
            stages[-1].meetings.append(equation)
            awaited.update(equation.outvars)
        else:
            stages[-1].own.append(equation)
    return stages


def _large_sums_apart(meetings: Equations, lanes: int) -> tuple[Equations, Equations]:
    sizes: dict[Any, int] = {}
    sums = {id(each): each.outvars[0].aval for each in meetings if each.primitive.name == "psum"}
    for aval in sums.values():
        sizes[aval.dtype] = sizes.get(aval.dtype, 0) + aval.size * aval.dtype.itemsize * lanes
    large = {key for key, aval in sums.items() if sizes[aval.dtype] > _MOST_GATHERED_BYTES}
    return [each for each in meetings if id(each) in large], [each for each in meetings if id(each) not in large]


def _cheap_to_redo(equations: Equations) -> dict[core.Var, core.JaxprEqn]:
    """What a later piece computes again, since it would read no less if that were kept for it."""
    redone: dict[core.Var, core.JaxprEqn] = {}
    sources: dict[core.Var, dict[Any, None]] = {}
    for equation in equations:
        if equation.primitive.name in _CHEAP:
            (result,) = equation.outvars
            read: dict[Any, None] = {
                source: None for x in variables(equation.invars) for source in sources.get(x, (x,))
            }
            if sum(math.prod(source.aval.shape) for source in read) <= 1.25 * math.prod(result.aval.shape):
                redone[result], sources[result] = equation, read
    return redone


def _piece(jaxpr: Any, own: Equations, results: list[core.Var], redone: dict[core.Var, core.JaxprEqn]) -> Any:
    needed, used = set(results), []
    own_ids = set(map(id, own))
    for equation in reversed([*(each for each in redone.values() if id(each) not in own_ids), *own]):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            used.append(equation)
            needed.update(variables(equation.invars))
    return part_of(jaxpr, used[::-1], results)
