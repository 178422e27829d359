"""Follows the batch's rows through a program: what each value depends on, and how it holds the rows."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxpar._jaxpr._facts import MARKER, Crossing, Fact, Kind, Marker, Operations, Trait, is_vouched_for, merged
from jaxpar._jaxpr.programs import (
    Equation,
    Nest,
    Program,
    bare,
    blocks_of,
    evaluate,
    frames_of,
    nest_of,
    parts_of_scan,
    primitive_of,
    settled,
    shape_of,
    walk,
)


class _Constant(NamedTuple):
    """It becomes a fact only where it is read, so that a crossing names that line."""

    atom: Any
    value: Any


def _either(one: Fact, other: Fact) -> Fact:
    if one == other:
        return one
    copy_of = one.copy_of if one.copy_of == other.copy_of else None
    adds_to = {one.copy_of or one.adds_to, other.copy_of or other.adds_to}
    fact = merged([one, other])._replace(runs=one.runs or other.runs, copy_of=copy_of)
    return fact._replace(adds_to=adds_to.pop() if len(adds_to) == 1 and not copy_of else None)


def _steered(fact: Fact, condition: Fact) -> Fact:
    return fact if fact.copy_of or condition.is_shared else merged([fact, condition])._replace(runs=fact.runs)


class Flow:
    """Goes through a program that was traced with a large prime number of `rows`, and keeps what it finds.

    Args:
        counts: The ids of the constants that change with the number of rows, as `changes` gives them.
        are_gathered: Whether `rows` counts the rows of `ctx.gather`, and not those of the batch.

    Attributes:
        marked: By a marker's name, the fact of its value and its shape outside any `vmap`.
        paths: By a marker's name, its equation after those whose blocks it is in.
        copied: By a marker's name, the weight whose unchanged values it first held.
        repeated: The markers in a block that is traced once and runs several times.
        table_types: The types of the arrays that the program indexes into.
        misuse: A crossing inside `per_device` that can't be what the user vouched for.
    """

    def __init__(self, rows: int, counts: Collection[int] = (), *, are_gathered: bool = False) -> None:
        self._operations, self._counts = Operations(rows, self._here, are_gathered=are_gathered), counts
        self.axis_in = self._operations.axis_in
        self.marked: dict[str, tuple[Fact, tuple[int, ...]]] = {}
        self.paths: dict[str, list[Equation]] = {}
        self.copied: dict[str, str] = {}
        self.repeated: set[str] = set()
        self.misuse: Crossing | None = None
        self.table_types: set[Any] = set()
        self._path: list[Equation] = []

    def through(self, program: Program, inputs: Sequence[Fact]) -> list[Fact]:
        """The facts of the program's results, given those of its arguments."""

        def rule(equation: Equation, given: list[Any]) -> list[Fact]:
            self._path.append(equation)
            outputs = self._outputs(equation, list(map(self._fact, given)))
            self._path.pop()
            return outputs

        return list(map(self._fact, evaluate(program, inputs, rule, _Constant)))

    def _fact(self, x: Fact | _Constant) -> Fact:
        if isinstance(x, Fact):
            return x
        return (
            Fact(crossing=self._here(Kind.COUNT)) if id(x.atom) in self._counts else self._operations.constant(x.value)
        )

    def _here(self, kind: Kind) -> Crossing | None:
        """A crossing at the present equation, unless the user vouches for that."""
        if not any(map(is_vouched_for, self._path)):
            detail = f" ({primitive_of(self._path[-1])})" if kind is Kind.UNKNOWN else ""
            return Crossing(kind, frames_of(self._path), detail)
        equation = self._path[-1]
        adds = equation.primitive.name in ("cumsum", "dot_general", "reduce_sum") and kind is Kind.COMBINES
        if kind is Kind.DRAWS or (adds and jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.inexact)):
            self.misuse = self.misuse or Crossing(Kind.PER_DEVICE, frames_of(self._path))
        return None

    def _outputs(self, equation: Equation, inputs: list[Fact]) -> list[Fact]:
        nest, blocks, params = nest_of(equation), blocks_of(equation), equation.params
        if equation.primitive is MARKER:
            return [self._marker(params["name"], inputs[0], shape_of(equation.invars[0]))]
        if nest in (None, Nest.COMBINER):
            if equation.primitive.name == "gather":
                self.table_types.add(equation.invars[0].aval.dtype)
            return self._operations.results(equation, inputs) if equation.outvars else []
        if nest is Nest.SCAN:
            return self._scan(equation, inputs)
        if nest is Nest.WHILE:
            of_test, of_body = params["cond_nconsts"], params["body_nconsts"]
            carries = self._loop(params["body_jaxpr"], inputs[of_test:], of_body, len(equation.outvars))
            [condition] = self.through(params["cond_jaxpr"], [*inputs[:of_test], *carries])
            return [_steered(carry, condition) for carry in carries]
        if nest is Nest.COND:
            outputs, *others = (self.through(branch, inputs[1:]) for branch in blocks)
            for other in others:
                outputs = list(map(self._joined, outputs, other))
            return [_steered(output, inputs[0]) for output in outputs]
        if nest is Nest.SOLVE:
            first = params["const_lengths"].matvec + params["const_lengths"].vecmat
            own, sides = inputs[first : first + params["const_lengths"].solve], inputs[sum(params["const_lengths"]) :]
            return self.through(params["jaxprs"].solve, [*own, *sides])
        if nest is not Nest.UNKNOWN and _shapes(bare(blocks[0])) == _shapes(equation):
            return self.through(blocks[0], inputs)
        return [self._unknown(equation, merged(inputs))] * len(equation.outvars)

    def _unknown(self, equation: Equation, fact: Fact) -> Fact:
        """Its blocks may run in any way, so they cross the rows if any rows or markers are in them."""
        inside = [path[-1] for path in walk([equation])]
        self.table_types.update(each.invars[0].aval.dtype for each in inside if each.primitive.name == "gather")
        shapes = (shape_of(atom) for each in inside for atom in (*each.invars, *each.outvars))
        markers = [each for each in inside if each.primitive is MARKER]
        if markers or any(self.axis_in(shape) is not None for shape in shapes):
            fact = fact._replace(crossing=fact.crossing or self._here(Kind.UNKNOWN))
        for marker in markers:
            self._marker(marker.params["name"], fact, shape_of(marker.invars[0]))
        return fact

    def _marker(self, name: str, fact: Fact, shape: tuple[int, ...]) -> Fact:
        if name in self.marked or any(nest_of(each) in (Nest.SCAN, Nest.WHILE) for each in self._path):
            self.repeated.add(name)
        earlier = self.marked.get(name, (fact,))[0]
        self.marked[name], self.paths[name] = (_either(earlier, fact), shape), list(self._path)
        if name == Marker.VALID:
            return fact._replace(traits=fact.traits | Trait.VALID)
        if name == Marker.DIFFERENTIATED:
            return Fact(crossing=Crossing(Kind.GRADIENT, frames_of(self._path)))
        if name in (Marker.GATHERED, Marker.SUMMED, Marker.AVERAGED, Marker.INDEX):
            is_sum = name == Marker.SUMMED and not fact.combined
            fact = merged([fact])._replace(combined=fact.combined or Crossing(Kind.CONTEXT, frames_of(self._path)))
            if name == Marker.INDEX:
                return fact._replace(traits=fact.traits | Trait.INDEX, runs=(1,))
            traits = fact.traits & ~(Trait.LOCAL | Trait.VALID)
            if name == Marker.GATHERED and Trait.VALID in fact.traits:
                traits |= Trait.MASKED
            return fact._replace(traits=traits, is_sum=is_sum)
        if fact.copy_of is not None:
            self.copied.setdefault(name, fact.copy_of)
        return fact._replace(copy_of=None) if name.startswith(Marker.STATISTIC) else fact

    def _scan(self, equation: Equation, inputs: list[Fact]) -> list[Fact]:
        (program,), (first, carries) = blocks_of(equation), parts_of_scan(equation)
        body, whole = bare(program), first + carries
        if self.axis_in([equation.params["length"]]) is None:
            return self._loop(program, inputs, first, carries)
        # It runs through the rows, so whatever it carries and changes passes from one row to the next.
        crossing = Fact(crossing=self._here(Kind.COMBINES))
        carried = [
            fact if body.outvars[number] is body.invars[first + number] else merged([fact, crossing])
            for number, fact in enumerate(inputs[first:whole])
        ]
        layouts = {fact.runs for fact in inputs[whole:]} - {None}
        turns = [merged([fact, crossing] if len(layouts) > 1 else [fact]) for fact in inputs[whole:]]
        outputs = self._loop(program, [*inputs[:first], *carried, *turns], first, carries)
        stacked = [
            merged([fact, crossing] if self.axis_in(shape_of(inner)) is not None else [fact])
            for fact, inner in zip(outputs[carries:], body.outvars[carries:], strict=True)
        ]
        return [*outputs[:carries], *(fact._replace(runs=next(iter(layouts), None)) for fact in stacked)]

    def _loop(self, body: Program, inputs: list[Fact], shared: int, carried: int) -> list[Fact]:
        return settled(lambda inputs: self.through(body, inputs), inputs, (shared, carried), self._joined)

    def _joined(self, one: Fact, other: Fact) -> Fact:
        """The fact of a value that may be either of two, which crosses rows if they lay them out differently."""
        fact = _either(one, other)
        clashes = one.runs and other.runs and one.runs != other.runs
        return fact._replace(crossing=fact.crossing or self._here(Kind.COMBINES)) if clashes else fact


def _shapes(block: Any) -> list[list[tuple[int, ...]]]:
    return [list(map(shape_of, variables)) for variables in (block.invars, block.outvars)]
