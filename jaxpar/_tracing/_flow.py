"""Follows values through a jaxpr and the blocks inside it: what each depends on, and how it holds the rows."""

from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from jaxpar._tracing._changes import is_vouched_for
from jaxpar._tracing._facts import Crossing, Fact, Kind, Trait, frames_of, merged
from jaxpar._tracing._operations import Operations
from jaxpar._tracing._spans import shape_of
from jaxpar.parallel import bare, blocks_of, constants_of

PREFIX = "jaxpar/"
GATHERED, SUMMED, AVERAGED, VALID, INDEX = (PREFIX + name for name in ("gather", "sum", "mean", "valid", "index"))
STATISTIC, DIFFERENTIATED = PREFIX + "statistic", PREFIX + "differentiated"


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
    """
    Attributes:
        marked: For each value that jaxpar has named with `checkpoint_name`, its fact and its shape outside any `vmap`.
        paths: For each, its equation after the blocks around it.
        copied: The weight that such a value first held.
        repeated: Those inside a block that is traced once and runs several times.
        table_types: Those of the arrays that the program indexes into.
        misuse: A crossing inside `per_device` that can't be what the user vouched for.
    """

    def __init__(self, rows: int, counts: Collection[int] = (), *, are_gathered: bool = False) -> None:
        """`counts` has the constants that change with the number of rows, as `Changes` gives them."""
        self._operations, self._counts = Operations(rows, self._here, are_gathered=are_gathered), counts
        self.axis_in = self._operations.axis_in
        self.marked: dict[str, tuple[Fact, tuple[int, ...]]] = {}
        self.paths: dict[str, list[Any]] = {}
        self.copied: dict[str, str] = {}
        self.repeated: set[str] = set()
        self.misuse: Crossing | None = None
        self.table_types: set[Any] = set()
        self._path: list[Any] = []  # The present equation, after the blocks around it.

    def through(self, jaxpr: Any, inputs: Sequence[Fact]) -> list[Fact]:
        values, jaxpr = constants_of(jaxpr), bare(jaxpr)
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(x: Any) -> Fact:
            if id(x) in self._counts:
                return Fact(crossing=self._here(Kind.COUNT))
            if isinstance(x, core.Literal) or x in values:
                return self._operations.constant(x.val if isinstance(x, core.Literal) else values[x])
            return known.get(x, Fact())

        for equation in jaxpr.eqns:
            self._path.append(equation)
            outputs = self._outputs(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, outputs, strict=True))
            self._path.pop()
        return list(map(read, jaxpr.outvars))

    def _here(self, kind: Kind) -> Crossing | None:
        if not any(map(is_vouched_for, self._path)):
            detail = f" ({self._path[-1].primitive.name})" if kind is Kind.UNKNOWN else ""
            return Crossing(kind, frames_of(self._path), detail)
        equation = self._path[-1]
        adds = equation.primitive.name in ("cumsum", "dot_general", "reduce_sum") and kind is Kind.COMBINES
        if kind is Kind.DRAWS or (adds and jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.inexact)):
            self.misuse = self.misuse or Crossing(Kind.PER_DEVICE, frames_of(self._path))
        return None

    def _outputs(self, equation: Any, inputs: list[Fact]) -> list[Fact]:
        name, params = equation.primitive.name, equation.params
        if name == "gather":
            self.table_types.add(equation.invars[0].aval.dtype)
        if name == "scan":
            return self._scan(equation, inputs)
        if name == "while":
            return self._while(params, inputs)
        if name == "cond":
            outputs, *others = (self.through(branch, inputs[1:]) for branch in params["branches"])
            for other in others:
                outputs = self._joined(outputs, other)
            return [_steered(output, inputs[0]) for output in outputs]
        if name == "name" and params["name"].startswith(PREFIX):
            return [self._marker(params["name"], inputs[0], shape_of(equation.invars[0]))]
        if name == "custom_linear_solve":
            first = params["const_lengths"].matvec + params["const_lengths"].vecmat
            own, sides = inputs[first : first + params["const_lengths"].solve], inputs[sum(params["const_lengths"]) :]
            return self.through(params["jaxprs"].solve, [*own, *sides])
        if not name.startswith(("reduce", "scatter", "select_and")):  # These hold the function that joins two values.
            for inner in blocks_of(equation):
                if _shapes(bare(inner)) == _shapes(equation):
                    return self.through(inner, inputs)
        return self._operations.results(equation, inputs) if equation.outvars else []

    def _marker(self, name: str, fact: Fact, shape: tuple[int, ...]) -> Fact:
        if name in self.marked or any(each.primitive.name in ("scan", "while") for each in self._path):
            self.repeated.add(name)
        earlier = self.marked.get(name, (fact,))[0]
        self.marked[name], self.paths[name] = (_either(earlier, fact), shape), list(self._path)
        if name == VALID:
            return fact._replace(traits=fact.traits | Trait.VALID)
        if name == DIFFERENTIATED:
            return Fact(crossing=Crossing(Kind.GRADIENT, frames_of(self._path)))
        if name in (GATHERED, SUMMED, AVERAGED, INDEX):
            is_sum = name == SUMMED and not fact.combined
            fact = merged([fact])._replace(combined=fact.combined or Crossing(Kind.CONTEXT, frames_of(self._path)))
            if name == INDEX:
                return fact._replace(traits=fact.traits | Trait.INDEX, runs=(1,))
            traits = fact.traits & ~(Trait.LOCAL | Trait.VALID)
            if name == GATHERED and Trait.VALID in fact.traits:
                traits |= Trait.MASKED
            return fact._replace(traits=traits, is_sum=is_sum)
        if fact.copy_of is not None:
            self.copied.setdefault(name, fact.copy_of)
        return fact._replace(copy_of=None) if name.startswith(STATISTIC) else fact

    def _scan(self, equation: Any, inputs: list[Fact]) -> list[Fact]:
        """Its inputs are constants, carries and slices, told apart by rank since JAX's own counts have changed form."""
        program, body = equation.params["jaxpr"], bare(equation.params["jaxpr"])
        whole, carries = (
            sum(len(shape_of(outer)) == len(shape_of(inner)) for outer, inner in zip(outside, inside, strict=True))
            for outside, inside in ((equation.invars, body.invars), (equation.outvars, body.outvars))
        )
        first = whole - carries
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

    def _while(self, params: Any, inputs: list[Fact]) -> list[Fact]:
        of_test, of_body = params["cond_nconsts"], params["body_nconsts"]
        carries = self._loop(params["body_jaxpr"], inputs[of_test:], of_body, len(inputs) - of_test - of_body)
        [condition] = self.through(params["cond_jaxpr"], [*inputs[:of_test], *carries])
        return [_steered(carry, condition) for carry in carries]

    def _loop(self, body: Any, inputs: list[Fact], first: int, count: int) -> list[Fact]:
        """Goes through the body until its `count` carries, from input `first` on, gain nothing new."""
        while True:
            outputs = self.through(body, inputs)
            carries = self._joined(inputs[first : first + count], outputs[:count])
            if carries == inputs[first : first + count]:
                return [*carries, *outputs[count:]]
            inputs = [*inputs[:first], *carries, *inputs[first + count :]]

    def _joined(self, ones: list[Fact], others: list[Fact]) -> list[Fact]:
        """For values that may be either of two."""
        facts = []
        for one, other in zip(ones, others, strict=True):
            fact = _either(one, other)
            if one.runs and other.runs and one.runs != other.runs:
                fact = fact._replace(crossing=fact.crossing or self._here(Kind.COMBINES))
            facts.append(fact)
        return facts


def _shapes(block: Any) -> list[list[tuple[int, ...]]]:
    return [list(map(shape_of, variables)) for variables in (block.invars, block.outvars)]
