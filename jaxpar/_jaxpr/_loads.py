"""Estimates from a forward program what its backward pass will keep in memory, and where it is best cut into blocks.

XLA fuses arithmetic on single entries, so a chain of it is taken to keep only the array that it starts from. The
figures only guide a search: a compiler has the last word.
"""

import enum
import functools
import itertools
import math
import operator
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp

from jaxpar._jaxpr.primitives import is_fused, is_linear, multiplications, multiplies_by_a_matrix
from jaxpar._jaxpr.programs import (
    DIFFERENTIATED,
    Equation,
    Nest,
    Program,
    Variable,
    bare,
    blocks_of,
    nest_of,
    params_of,
    parts_of_scan,
    read_by,
    shape_of,
    variables,
)

_SUMS = ("kept", "products", "flops", "flops_of_products", "backward_flops")


class Origin(enum.Flag):
    """What a value depends on. An *activation* depends on both."""

    NOTHING = 0
    ROWS = enum.auto()
    LEARNERS = enum.auto()
    BOTH = ROWS | LEARNERS


@dataclass
class Load:
    """What one equation costs. Bytes count only the arrays that depend on the rows.

    Attributes:
        kept: The bytes that the backward pass keeps for it.
        products: Those of `kept` that are the results of products with a matrix or a kernel.
        passing: The most bytes that it needs besides, for a moment.
        weight: The entries of the largest array without rows that it reads whole.
        flops: Those of its forward pass. `flops_of_products` are the part that `products` are made with.
        backward_flops: Those of its gradients.
        inside: The weighed blocks that it holds.
    """

    kept: float = 0
    products: float = 0
    passing: float = 0
    weight: int = 0
    flops: float = 0
    flops_of_products: float = 0
    backward_flops: float = 0
    inside: list["Weighed"] = field(default_factory=list)


@dataclass(frozen=True)
class Division:
    """A program as blocks that are recomputed.

    Attributes:
        spans: The places of each block's equations, which have no gap between them.
        entered: For the place of an equation that is too large for a block, how each of its own programs is divided.
        between: The bytes that are kept between blocks.
        largest: The bytes of the largest block.
    """

    spans: list[range]
    entered: dict[int, list["Division"]]
    between: float
    largest: float


class Weighed:
    """A program with the `Load` of each equation, and the `Origin` of each variable."""

    def __init__(self, program: Program, arguments: Sequence[Origin], constants: Origin = Origin.NOTHING) -> None:
        self.equations: list[Equation] = list(program.eqns)
        self.origins = dict(zip(bare(program).invars, arguments, strict=True))
        self.origins |= dict.fromkeys(bare(program).constvars, constants)
        self._kept: set[Variable] = set()
        self._sources: dict[Variable, Variable] = {}  # The array in memory that a fused value is made from.
        self.loads = [self._load_of(equation) for equation in self.equations]
        self.results = self._origins_of(bare(program).outvars)
        self.totals = {name: sum(getattr(load, name) for load in self.loads) for name in _SUMS}
        self.passing = max((load.passing for load in self.loads), default=0.0)
        self.weight = max((load.weight for load in self.loads), default=0)

    def _origins_of(self, atoms: Sequence[Any]) -> list[Origin]:
        return [self.origins[x] if variables([x]) else Origin.NOTHING for x in atoms]

    def _bytes_of(self, atoms: Sequence[Any]) -> float:
        return sum(bytes_of(x) for x in variables(atoms) if Origin.ROWS in self.origins[x])

    def _newly_kept(self, atoms: Iterable[Any]) -> float:
        new = [x for x in variables(atoms) if x not in self._kept]
        self._kept.update(new)
        return self._bytes_of(new)

    def _largest_weight(self, equation: Equation) -> int:
        weights = (x for x in variables(equation.invars) if Origin.ROWS not in self.origins[x])
        return max(map(_entries_of, weights), default=0)

    def _load_of(self, equation: Equation) -> Load:
        given, nest = self._origins_of(equation.invars), nest_of(equation)
        origin = functools.reduce(operator.or_, given, Origin.NOTHING)
        for x in equation.outvars:
            has_gradient = equation.primitive.name != "stop_gradient" and _is_float(x)
            self.origins[x] = origin if has_gradient else origin & Origin.ROWS
        learning = [x for x, own in zip(equation.invars, given, strict=True) if Origin.LEARNERS in own]
        fuses, load = is_fused(equation), Load(flops=multiplications(equation))
        if not fuses and nest not in (None, Nest.COMBINER):
            return self._load_of_nest(equation, given, origin)
        if not fuses:
            load.passing = self._bytes_of([*equation.invars, *equation.outvars])
            load.weight = self._largest_weight(equation)
        for x in equation.outvars if fuses else ():
            if len(large := [each for each in learning if _entries_of(each) >= _entries_of(x)]) == 1:
                self._sources[x] = self._sources.get(large[0], large[0])
        if load.flops:  # Each side of a product is kept for the other's gradient.
            sides = [x for x, other in zip(equation.invars, given[::-1], strict=True) if Origin.LEARNERS in other]
            load.kept, load.backward_flops = self._newly_kept(sides), load.flops * len(sides)
            if sides and multiplies_by_a_matrix(equation.primitive, **equation.params):
                load.products, load.flops_of_products = self._bytes_of(equation.outvars), load.flops
        elif not is_linear(equation, len(learning)) and any(map(_is_float, equation.outvars)):
            load.kept = self._newly_kept(self._sources.get(x, x) for x in learning)
        return load

    def _load_of_nest(self, equation: Equation, given: list[Origin], origin: Origin) -> Load:
        nest, blocks = nest_of(equation), blocks_of(equation)
        if nest is Nest.SCAN:  # What the turns carry comes to depend on all that they read.
            shared, carried = parts_of_scan(equation)
            given[shared : shared + carried] = [origin] * carried
        if nest in (*DIFFERENTIATED, Nest.CUSTOM):
            inside = [Weighed(block, given[nest is Nest.COND :]) for block in blocks]
        else:
            inside = [Weighed(block, [origin] * len(bare(block).invars)) for block in blocks]
        # Of the branches for several kinds of device, a lighter one is written for the device at hand.
        pick = min if params_of(equation).get("branches_platforms") else max
        main, turns = pick(inside, key=lambda each: each.totals["kept"]), _turns_of(equation)
        if nest in (Nest.CALL, Nest.REMAT):
            self.origins |= dict(zip(equation.outvars, main.results, strict=True))
        load = Load(**{name: turns * main.totals[name] for name in _SUMS}, passing=main.passing, inside=inside)
        load.weight = self._largest_weight(equation) if nest is Nest.CUSTOM else main.weight
        if nest in (Nest.REMAT, Nest.CUSTOM, Nest.WHILE):  # These keep their arguments, and make the rest again.
            load.kept = self._newly_kept(equation.invars) if Origin.LEARNERS in origin else 0
        if nest is Nest.REMAT:
            load.passing, load.backward_flops = load.passing + main.totals["kept"], load.backward_flops + load.flops
        elif nest is Nest.WHILE:
            load.passing, load.products = load.passing + self._bytes_of(equation.invars), 0
        elif nest is Nest.CUSTOM and load.flops and load.kept:  # A kernel, such as that of attention.
            load.products, load.flops_of_products = self._bytes_of(equation.outvars), load.flops
        return load

    @functools.cached_property
    def _crossing(self) -> list[float]:
        """For each place between equations, the bytes of what is made before it and read after it."""
        last_use = {x: at for at, equation in enumerate(self.equations) for x in variables(equation.invars)}
        changes = [0.0] * (len(self.equations) + 1)
        for at, equation in enumerate(self.equations):
            for x in (x for x in equation.outvars if x in last_use):
                changes[at + 1] += bytes_of(x)
                changes[last_use[x] + 1] -= bytes_of(x)
        return list(itertools.accumulate(changes))

    @functools.cached_property
    def _divisions(self) -> list[Division]:
        return [self._divided(self.totals["kept"] / 2 ** (power / 3)) for power in range(3, 28)]

    def divided(self, *, for_host: bool = False) -> Division:
        """The division that keeps the least. What lies between blocks weighs less if it goes to the host."""
        return min(self._divisions, key=lambda each: each.between / (4 if for_host else 1) + each.largest)

    def _divided(self, most: float) -> Division:
        """Cuts where the fewest bytes cross, so that no block of several equations keeps more than `most`."""
        entered = {
            at: [each._divided(most) for each in load.inside]
            for at, load in enumerate(self.loads)
            if load.kept > most and load.inside and nest_of(self.equations[at]) in (Nest.CALL, Nest.COND, Nest.SCAN)
        }
        # An effect can't be repeated, and a loop of unknown length has no gradient that would need it.
        alone = {at for at, each in enumerate(self.equations) if each.effects or nest_of(each) is Nest.WHILE}
        sizes = [2 * most + 1 if at in alone or at in entered else load.kept for at, load in enumerate(self.loads)]
        spans = [x for x in _cheapest_cuts(sizes, self._crossing, most) if x[0] not in alone and x[0] not in entered]
        blocks = {span: sum(sizes[span.start : span.stop]) for span in spans}
        read = variables(x for span in spans if blocks[span] for x in read_by(self.equations[span.start : span.stop]))
        between, largest = self._bytes_of(read), max(blocks.values(), default=0)
        for at, divisions in entered.items():
            between += _turns_of(self.equations[at]) * max(each.between for each in divisions)
            largest = max(largest, *(each.largest for each in divisions))
        return Division([span for span in spans if blocks[span]], entered, between, largest)


def _cheapest_cuts(sizes: Sequence[float], prices: Sequence[float], most: float) -> Iterator[range]:
    """Cuts a list into spans of at most that size, or of one item. A cut before item i costs `prices[i]`."""
    before = [0.0, *itertools.accumulate(sizes)]
    costs, starts, window = [0.0], [0], deque([0])  # The window has the possible starts, from the cheapest.
    for end in range(1, len(sizes) + 1):
        while len(window) > 1 and before[end] - before[window[0]] > most:
            window.popleft()
        starts.append(window[0])
        costs.append(costs[window[0]] + prices[end])
        while window and costs[window[-1]] > costs[end]:
            window.pop()
        window.append(end)
    ends = [len(sizes)]
    while ends[-1]:
        ends.append(starts[ends[-1]])
    return itertools.starmap(range, itertools.pairwise(reversed(ends)))


def _is_float(variable: Variable) -> bool:
    return hasattr(variable.aval, "dtype") and jnp.issubdtype(variable.aval.dtype, jnp.inexact)


def _turns_of(equation: Equation) -> int:
    return params_of(equation)["length"] if nest_of(equation) is Nest.SCAN else 1


def _entries_of(variable: Variable) -> int:
    return math.prod(shape_of(variable))


def bytes_of(variable: Variable) -> int:
    return _entries_of(variable) * getattr(getattr(variable.aval, "dtype", None), "itemsize", 0)
