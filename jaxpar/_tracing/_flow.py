"""Follows values through a jaxpr: what each depends on, and how it holds the batch's rows.

The jaxpr is traced with a large prime number of rows, so an axis holds the rows exactly if that prime divides its size.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend import core

PREFIX = "jaxpar/"
COMBINED, ROW_BY_ROW, STATISTIC = (PREFIX + name for name in ("combined", "row by row", "statistic"))
UNEVEN = -1

# Each only moves or casts its first input.
_COPIES = {"broadcast_in_dim", "convert_element_type", "copy", "name", "reshape", "squeeze", "stop_gradient"}
_COPIES |= {"reshard", "sharding_constraint", "transpose"}
_KEEP_ROWS_APART = {"concatenate", "slice", "split", "tile"}
_DRAWS = {"random_bits", "random_fold_in", "random_gamma", "random_split"}


class Trait(enum.Flag):
    LOCAL = enum.auto()  # It depends on the rows that this device holds.
    MIXED = enum.auto()  # It combines different ones of those rows, or depends on their number.
    COMBINED = enum.auto()  # It depends on `ctx.gather`, `ctx.sum` or `ctx.mean`.
    NOISE = enum.auto()  # It depends on a draw that has an axis of rows but no key for each.
    CUT = enum.auto()  # A slice or a reshape has cut the rows at a place that doesn't grow with their number.


class Fact(NamedTuple):
    """
    Attributes:
        fields: The batch's fields that it depends on.
        copy_of: The weight whose unchanged values it holds, if any.
        run: On its axis of rows, how many neighbouring entries belong to one row; None if all of a row's do,
            and UNEVEN if parts with different counts were joined.
        is_tail: Whether it is a slice that leaves out the first rows.
    """

    traits: Trait = Trait(0)
    fields: frozenset[str] = frozenset()
    copy_of: str | None = None
    run: int | None = None
    is_tail: bool = False


def merged(facts: Sequence[Fact]) -> Fact:
    traits, fields = Trait(0), frozenset[str]()
    for fact in facts:
        if fact.traits:
            traits, fields = traits | fact.traits, fields | fact.fields
    return Fact(traits, fields)


def _either(one: Fact, other: Fact) -> Fact:
    copy_of = one.copy_of if one.copy_of == other.copy_of else None
    return merged([one, other])._replace(copy_of=copy_of, run=one.run or other.run)


def _steered(fact: Fact, condition: Fact) -> Fact:
    """A branch or a loop that all rows take together usually only skips work, so it doesn't count as mixing them."""
    steering = condition._replace(traits=condition.traits & ~Trait.MIXED)
    return fact if fact.copy_of else merged([fact, steering])._replace(run=fact.run)


def _shape(variable: Any) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


class Flow:
    """
    Attributes:
        marked: For each value that jaxpar has named with `checkpoint_name`, its fact and its shape outside any `vmap`.
        copied: The weight that such a value first held.
        nested: Those inside a block that is traced once and may run often, such as a scan, a remat or a jit.
    """

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self.marked: dict[str, tuple[Fact, tuple[int, ...]]] = {}
        self.copied: dict[str, str] = {}
        self.nested: set[str] = set()
        self._depth = 0

    def axis_in(self, shape: Sequence[int]) -> int | None:
        return next((axis for axis, size in enumerate(shape) if size and size % self._rows == 0), None)

    def through(self, jaxpr: Any, inputs: Sequence[Fact]) -> list[Fact]:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(variables: Sequence[Any]) -> list[Fact]:
            return [self._literal(x) if isinstance(x, core.Literal) else known.get(x, Fact()) for x in variables]

        for equation in jaxpr.eqns:
            known.update(zip(equation.outvars, self._equation(equation, read(equation.invars)), strict=True))
        return read(jaxpr.outvars)

    def _literal(self, literal: Any) -> Fact:
        """`len(x)` shows as the prime itself. As an integer, it usually only makes an index positive."""
        if _shape(literal) or literal.val != self._rows:
            return Fact()
        return Fact(Trait.LOCAL | Trait.MIXED if literal.aval.dtype.kind == "f" else Trait.LOCAL)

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
            return [self._marker(params["name"], inputs[0], _shape(equation.invars[0]))]
        if not name.startswith(("reduce", "scatter", "select_and")):  # These hold the function that joins two values.
            for inner in core.jaxprs_in_params(params):
                if (len(inner.invars), len(inner.outvars)) == (len(inputs), len(equation.outvars)):
                    return self.through(inner, inputs)
        return [self._operation(equation, inputs, _shape(output)) for output in equation.outvars]

    def _marker(self, name: str, fact: Fact, shape: tuple[int, ...]) -> Fact:
        self.marked[name] = fact, shape
        if self._depth:
            self.nested.add(name)
        if name == COMBINED:
            return fact._replace(traits=fact.traits & ~(Trait.LOCAL | Trait.CUT) | Trait.COMBINED, copy_of=None)
        if name == ROW_BY_ROW:
            return fact._replace(traits=fact.traits & ~Trait.MIXED)
        if fact.copy_of is not None:
            self.copied.setdefault(name, fact.copy_of)
        return fact._replace(copy_of=None) if name.startswith(STATISTIC) else fact

    def _operation(self, equation: Any, inputs: list[Fact], shape: tuple[int, ...]) -> Fact:
        name, fact = equation.primitive.name, merged(inputs)
        shapes = [_shape(variable) for variable in equation.invars]
        with_rows = [(each, own) for each, own in zip(inputs, shapes, strict=True) if self.axis_in(own) is not None]
        local_rows = any(Trait.LOCAL in each.traits for each, _ in with_rows)
        traits, axis = fact.traits, self.axis_in(shape)
        if local_rows and self._mixes(equation, shape):
            traits |= Trait.MIXED
        if name in _DRAWS and axis is not None and not local_rows:
            traits |= Trait.NOISE
        if name == "concatenate" and axis == equation.params["dimension"] and inputs[0].is_tail:
            traits |= Trait.MIXED  # The last rows have moved to the front, as in `jnp.roll`.
        run = None if axis is None else self._run(equation, with_rows, shape, axis)
        if local_rows and name in ("reshape", "slice", "split") and (axis is None or (name == "reshape" and not run)):
            starts = zip(equation.params.get("start_indices", ()), shapes[0], strict=False)
            return Fact(traits | Trait.CUT, fact.fields, is_tail=any(at and not n % self._rows for at, n in starts))
        return Fact(traits, fact.fields, inputs[0].copy_of if name in _COPIES else None, run)

    def _mixes(self, equation: Any, shape: tuple[int, ...]) -> bool:
        """For an operation on local rows: whether one row's result depends on another row."""
        if math.prod(shape) and math.prod(shape) % self._rows**2 == 0:  # Each row meets each.
            return True
        if equation.primitive.name.startswith("scatter"):
            return self.axis_in(shape) is None
        first = _shape(equation.invars[0])
        return self.axis_in([first[axis] for axis in _spanned(equation)]) is not None

    def _run(self, equation: Any, inputs: list[tuple[Fact, Any]], shape: tuple[int, ...], axis: int) -> int | None:
        name, runs = equation.primitive.name, []
        for fact, own in inputs:
            own_axis = self.axis_in(own)
            assert own_axis is not None
            run, is_alike = fact.run or own[own_axis] // self._rows, own[own_axis] == shape[axis]
            if run == UNEVEN:
                if is_alike or name not in ("slice", "split"):
                    return UNEVEN
                continue
            if name == "reshape":
                run, rest = divmod(run * math.prod(own[own_axis + 1 :]), max(math.prod(shape[axis + 1 :]), 1))
                run = 0 if rest else run
            elif name not in _KEEP_ROWS_APART and not (fact.run and is_alike):
                continue
            runs.append(run)
        if name == "concatenate" and equation.params["dimension"] == axis and len(set(runs)) > 1:
            return UNEVEN
        return next((run for run in runs if run and shape[axis] % (self._rows * run) == 0), None)

    def _scan(self, equation: Any, inputs: list[Fact]) -> list[Fact]:
        """Its inputs are constants, carries and slices, told apart by rank since JAX's own counts have changed form."""
        body = getattr(equation.params["jaxpr"], "jaxpr", equation.params["jaxpr"])
        whole, carries = (
            sum(len(_shape(outer)) == len(_shape(inner)) for outer, inner in zip(outside, inside, strict=True))
            for outside, inside in ((equation.invars, body.invars), (equation.outvars, body.outvars))
        )
        return self._loop(body, inputs, whole - carries, carries)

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


def _spanned(equation: Any) -> Sequence[int]:
    """The axes of its first input along which an operation combines entries."""
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        return params["dimension_numbers"][0][0]
    if name.startswith(("reduce_", "argm")):
        return params.get("axes", ())
    if name == "rev":
        return params["dimensions"]
    return [params["axis"]] if name.startswith("cum") else [params["dimension"]] if name == "sort" else ()
