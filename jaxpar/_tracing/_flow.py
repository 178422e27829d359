"""Follows values through a jaxpr and the blocks inside it: what each depends on, and how it holds the rows."""

from collections.abc import Sequence
from typing import Any

from jax.extend import core

from jaxpar._tracing._facts import Fact, Trait, merged
from jaxpar._tracing._operations import Operations, shape_of

PREFIX = "jaxpar/"
COMBINED, ROW_BY_ROW, STATISTIC = (PREFIX + name for name in ("combined", "row by row", "statistic"))


def _either(one: Fact, other: Fact) -> Fact:
    copy_of = one.copy_of if one.copy_of == other.copy_of else None
    return merged([one, other])._replace(copy_of=copy_of, run=one.run or other.run)


def _steered(fact: Fact, condition: Fact) -> Fact:
    """A branch or a loop that all rows take together usually only skips work, so it doesn't count as mixing them."""
    steering = condition._replace(traits=condition.traits & ~Trait.MIXED)
    return fact if fact.copy_of else merged([fact, steering])._replace(run=fact.run)


class Flow:
    """
    Attributes:
        marked: For each value that jaxpar has named with `checkpoint_name`, its fact and its shape outside any `vmap`.
        copied: The weight that such a value first held.
        nested: Those inside a block that is traced once and may run often, such as a scan, a remat or a jit.
    """

    def __init__(self, rows: int) -> None:
        self._operations = Operations(rows)
        self.axis_in = self._operations.axis_in
        self.marked: dict[str, tuple[Fact, tuple[int, ...]]] = {}
        self.copied: dict[str, str] = {}
        self.nested: set[str] = set()
        self._depth = 0

    def through(self, jaxpr: Any, inputs: Sequence[Fact]) -> list[Fact]:
        constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        known.update(zip(jaxpr.constvars, map(self._operations.constant, constants), strict=False))

        def read(variables: Sequence[Any]) -> list[Fact]:
            return [
                self._operations.constant(x.val) if isinstance(x, core.Literal) else known.get(x, Fact())
                for x in variables
            ]

        for equation in jaxpr.eqns:
            known.update(zip(equation.outvars, self._equation(equation, read(equation.invars)), strict=True))
        return read(jaxpr.outvars)

    def _equation(self, equation: Any, inputs: list[Fact]) -> list[Fact]:
        is_block = equation.primitive.name.startswith(("scan", "while", "jit", "remat", "checkpoint"))
        self._depth += is_block
        outputs = self._outputs(equation, inputs)
        self._depth -= is_block
        return outputs

    def _outputs(self, equation: Any, inputs: list[Fact]) -> list[Fact]:
        name, params = equation.primitive.name, equation.params
        if name == "scan":
            return self._scan(equation, inputs)
        if name == "while":
            return self._while(params, inputs)
        if name == "cond":
            outputs, *others = (self.through(branch, inputs[1:]) for branch in params["branches"])
            for other in others:
                outputs = list(map(_either, outputs, other))
            return [_steered(output, inputs[0]) for output in outputs]
        if name == "name" and params["name"].startswith(PREFIX):
            return [self._marker(params["name"], inputs[0], shape_of(equation.invars[0]))]
        if not name.startswith(("reduce", "scatter", "select_and")):  # These hold the function that joins two values.
            for inner in core.jaxprs_in_params(params):
                if (len(inner.invars), len(inner.outvars)) == (len(inputs), len(equation.outvars)):
                    return self.through(inner, inputs)
        return [self._operations.result(equation, inputs, shape_of(output)) for output in equation.outvars]

    def _marker(self, name: str, fact: Fact, shape: tuple[int, ...]) -> Fact:
        self.marked[name] = fact, shape
        if self._depth:
            self.nested.add(name)
        if name == COMBINED:
            return fact._replace(traits=fact.traits & ~(Trait.LOCAL | Trait.CUT) | Trait.COMBINED, copy_of=None)
        if name == ROW_BY_ROW:
            return fact._replace(traits=fact.traits & ~(Trait.MIXED | Trait.PLACE))
        if fact.copy_of is not None:
            self.copied.setdefault(name, fact.copy_of)
        return fact._replace(copy_of=None) if name.startswith(STATISTIC) else fact

    def _scan(self, equation: Any, inputs: list[Fact]) -> list[Fact]:
        """Its inputs are constants, carries and slices, told apart by rank since JAX's own counts have changed form."""
        body = getattr(equation.params["jaxpr"], "jaxpr", equation.params["jaxpr"])
        whole, carries = (
            sum(len(shape_of(outer)) == len(shape_of(inner)) for outer, inner in zip(outside, inside, strict=True))
            for outside, inside in ((equation.invars, body.invars), (equation.outvars, body.outvars))
        )
        first, outputs = whole - carries, self._loop(body, inputs, whole - carries, carries)
        if self.axis_in([equation.params["length"]]) is None:
            return outputs
        # It runs through the rows, so what it carries of one row reaches the next.
        carried = [
            x._replace(traits=x.traits | Trait.MIXED) if Trait.LOCAL in x.traits else x for x in outputs[:carries]
        ]
        return self._loop(body, [*inputs[:first], *carried, *inputs[whole:]], first, carries)

    def _while(self, params: Any, inputs: list[Fact]) -> list[Fact]:
        of_test, of_body = params["cond_nconsts"], params["body_nconsts"]
        carries = self._loop(params["body_jaxpr"], inputs[of_test:], of_body, len(inputs) - of_test - of_body)
        [condition] = self.through(params["cond_jaxpr"], [*inputs[:of_test], *carries])
        return [_steered(carry, condition) for carry in carries]

    def _loop(self, body: Any, inputs: list[Fact], first: int, count: int) -> list[Fact]:
        """Goes through the body until its `count` carries, from input `first` on, gain nothing new."""
        while True:
            outputs = self.through(body, inputs)
            carries = list(map(_either, inputs[first : first + count], outputs))
            if carries == inputs[first : first + count]:
                return [*carries, *outputs[count:]]
            inputs = [*inputs[:first], *carries, *inputs[first + count :]]
