"""Cuts one lane's program wherever the lanes meet, as in a batch norm. The cuts never depend on the topology."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp

from jaxpar._jaxpr import Across, Equation, Nest, Program, Variable, primitives, programs, variables
from jaxpar.exact._sealing import across_lanes

Equations = list[Equation]

_MOST_GATHERED_BYTES = 2**20


@dataclass
class Stage:
    """What each lane computes alone, and the meetings that follow.

    Attributes:
        own: The equations that need no other lane.
        piece: Those equations as a program, whose arguments and results are variables of the whole program.
        folded: Large sums, to which each lane adds its part at once, so that the parts aren't all kept.
        meetings: The other collectives, and the loops and branches that hold some.
        kept: The results of `piece` that are needed after the last lane has run it.
    """

    own: Equations = field(default_factory=list)
    meetings: Equations = field(default_factory=list)
    folded: Equations = field(default_factory=list)
    kept: dict[Variable, None] = field(default_factory=dict)
    piece: Program = None


def stages_of(jaxpr: Program, differing: set[Variable], lanes: int) -> list[Stage]:
    """Cuts a flat program into stages. `differing` has the variables whose values depend on the lane."""
    equations = [each for each in jaxpr.eqns if across_lanes(each) is not Across.INDEX]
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


def differing_in(program: Program, arguments: Sequence[bool]) -> set[Variable]:
    """The variables that may differ from lane to lane, given which arguments do."""
    found = set(itertools.compress(program.invars, arguments))

    def rule(equation: Equation, given: list[bool]) -> list[bool]:
        results = differing_results(equation, given)
        found.update(itertools.compress(equation.outvars, results))
        return results

    programs.evaluate(program, arguments, rule, lambda *_: False)
    return found


def differing_results(equation: Equation, given: list[bool]) -> list[bool]:
    """Which of the equation's results may differ from lane to lane, given which of its arguments do."""

    def of_block(block: Program, arguments: list[bool]) -> list[bool]:
        return programs.evaluate(block, arguments, differing_results, lambda *_: False)

    if (meeting := across_lanes(equation)) is None:
        return [any(given)] * len(equation.outvars)
    nest, blocks = programs.nest_of(equation), programs.blocks_of(equation)
    if nest is Nest.COND:
        return list(map(any, zip(*(of_block(block, given[1:]) for block in blocks), strict=True)))
    if nest is Nest.SCAN:
        return programs.settled(lambda x: of_block(blocks[0], x), given, programs.parts_of_scan(equation), operator.or_)
    return [meeting is Across.INDEX] * len(equation.outvars)


def _needing_no_weights(jaxpr: Program, equations: Equations, differing: set[Variable]) -> set[int]:
    """Finds the meetings that need no weight, such as the count of real rows, and what leads to them.

    They go first. A model with no batch norm then runs forwards and backwards in one piece, and a device holds the
    activations of one lane at a time.
    """
    weighted = {x for x in jaxpr.invars if x not in differing and jnp.issubdtype(x.aval.dtype, jnp.inexact)}
    for equation in equations:
        if not weighted.isdisjoint(variables(equation.invars)):
            weighted.update(equation.outvars)
    needed: set[Variable] = set()
    early = set()
    for equation in reversed(equations):
        if not needed.isdisjoint(equation.outvars) or (
            across_lanes(equation) and weighted.isdisjoint(variables(equation.invars))
        ):
            early.add(id(equation))
            needed.update(variables(equation.invars))
    return early


def _cut(equations: Equations) -> list[Stage]:
    """A stage goes on until something needs the result of one of its meetings."""
    stages = [Stage()]
    awaited: set[Variable] = set()
    for equation in equations:
        if not awaited.isdisjoint(variables(equation.invars)):
            stages.append(Stage())
            awaited = set()
        if across_lanes(equation):
            stages[-1].meetings.append(equation)
            awaited.update(equation.outvars)
        else:
            stages[-1].own.append(equation)
    return stages


def _large_sums_apart(meetings: Equations, lanes: int) -> tuple[Equations, Equations]:
    sizes: dict[Any, int] = {}
    sums = {id(each): each.outvars[0].aval for each in meetings if across_lanes(each) is Across.SUM}
    for aval in sums.values():
        sizes[aval.dtype] = sizes.get(aval.dtype, 0) + aval.size * aval.dtype.itemsize * lanes
    large = {key for key, aval in sums.items() if sizes[aval.dtype] > _MOST_GATHERED_BYTES}
    return [each for each in meetings if id(each) in large], [each for each in meetings if id(each) not in large]


def _cheap_to_redo(equations: Equations) -> dict[Variable, Equation]:
    """Finds the values that a later piece computes again, since it would read no less if they were kept for it."""
    redone: dict[Variable, Equation] = {}
    sources: dict[Variable, dict[Any, None]] = {}
    for equation in equations:
        if primitives.is_cheap(equation):
            (result,) = equation.outvars
            read: dict[Any, None] = {
                source: None for x in variables(equation.invars) for source in sources.get(x, (x,))
            }
            if sum(math.prod(source.aval.shape) for source in read) <= 1.25 * math.prod(result.aval.shape):
                redone[result], sources[result] = equation, read
    return redone


def _piece(jaxpr: Program, own: Equations, results: list[Variable], redone: dict[Variable, Equation]) -> Program:
    needed, used = set(results), []
    own_ids = set(map(id, own))
    for equation in reversed([*(each for each in redone.values() if id(each) not in own_ids), *own]):
        if equation.effects or not needed.isdisjoint(equation.outvars):
            used.append(equation)
            needed.update(variables(equation.invars))
    return programs.part_of(jaxpr, used[::-1], results)
