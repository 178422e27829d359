"""What is known of one value in a program, and what one operation does to the rows in it.

An operation keeps the rows apart only if a rule here proves it. The trace has a large prime number of rows, so an axis
holds the rows exactly if that prime divides its size.
"""

import enum
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching

from jaxpar._errors import users_line
from jaxpar._jaxpr.primitives import COPIES, indexed_axes, spanned
from jaxpar._jaxpr.programs import Equation, Frames, primitive_of, scope_of, shape_of

_VOUCHED = "jaxpar_row_by_row"
Runs = tuple[int, ...]


class Marker(enum.StrEnum):
    """The names of markers that mean something to `Flow`. Of any other marker, it only notes what it knows there."""

    GATHERED = "gather"  # This and the next four stand for the results of the members of `ctx` of the same names.
    SUMMED = "sum"
    AVERAGED = "mean"
    VALID = "valid"
    INDEX = "index"
    STATISTIC = "statistic"  # The start of a name, for a batch norm's new running mean or variance.
    DIFFERENTIATED = "differentiated"  # A factor in a gradient that passes from one row to the others.


# A primitive of jaxpar's own, so that no change in JAX can drop or rename it. A program that has it is never compiled.
MARKER = core.Primitive("jaxpar_marker")
MARKER.def_impl(lambda x, *, name: x)
MARKER.def_abstract_eval(lambda x, *, name: x)
ad.primitive_jvps[MARKER] = lambda primals, tangents, *, name: (marked(primals[0], name), tangents[0])
batching.primitive_batchers[MARKER] = lambda arrays, axes, *, name: (marked(arrays[0], name), axes[0])


def marked(x: jax.Array, name: str) -> jax.Array:
    """Returns `x`, and leaves a marker of this name in the program that is being traced."""
    return MARKER.bind(x, name=name)


def vouching() -> AbstractContextManager[Any]:
    """What is traced inside counts as keeping the rows apart, by the user's word."""
    return jax.named_scope(_VOUCHED)


def is_vouched_for(equation: Equation) -> bool:
    return scope_of(equation, _VOUCHED) is not None


class Trait(enum.Flag):
    """Something that a value depends on."""

    LOCAL = enum.auto()  # It depends on the rows that this device holds.
    NOISE = enum.auto()  # It depends on a draw that has an axis of rows but no key for each.
    VALID = enum.auto()  # It depends on `ctx.valid`.
    MASKED = enum.auto()  # It depends on `ctx.gather(ctx.valid)`.
    INDEX = enum.auto()  # It depends on `ctx.index`.


class Kind(enum.Enum):
    """The ways in which code can need more than its own row. Each value says what the code does."""

    COMBINES = "combines different rows of the batch"
    DRAWS = "draws random numbers for all rows from one key"
    PLACE = "depends on a row's place in the batch"
    COUNT = "depends on the number of rows"
    UNEVEN = "joins arrays that have unequal numbers of entries for each row"
    UNKNOWN = "passes the rows through an operation that jaxpar can't follow"
    CONTEXT = "reads the whole batch through ctx"
    GRADIENT = "takes a gradient through a batch norm or a function of ctx, which passes it on from row to row"
    UNMASKED = "uses the rows of ctx.gather without asking which are real"
    PER_DEVICE = "combines rows, or draws for them from one key, inside per_device"


@dataclass(frozen=True, eq=False)
class Crossing:
    """A place in the user's code where a row's result comes to depend on the rest of the batch.

    Attributes:
        frames: The files and lines of the calls that led there, from the innermost.
    """

    kind: Kind
    frames: Frames
    detail: str = ""

    def __str__(self) -> str:
        return f"The code at {users_line(self.frames)} {self.kind.value}{self.detail}"


class Fact(NamedTuple):
    """What one value of a program depends on, and how it holds the batch's rows.

    Attributes:
        fields: The batch's fields that it depends on.
        crossing: The first place where it came to depend on other rows. None proves that it doesn't.
        combined: The first place where it came to depend on them through `ctx`.
        runs: How its axis of rows is laid out. Each run goes through all rows once, with so many entries of each side
            by side. Two views that are joined end to end have (1, 1). None fits any layout.
        copy_of: The weight whose unchanged values it holds, if any.
        place: Where it was made, if it is `arange(len(x))`. That crosses no rows while it only picks each one's own.
        columns: The entries of its last axis that hold that place; None for all.
        is_false: Whether it is False everywhere, as the test for a negative place is.
        is_sum: Whether it is linear in results of `ctx.sum`, so that those of microbatches add up.
        adds_to: The weight that it is, plus such a sum.
    """

    traits: Trait = Trait(0)
    fields: frozenset[str] = frozenset()
    crossing: Crossing | None = None
    combined: Crossing | None = None
    runs: tuple[int, ...] | None = None
    copy_of: str | None = None
    place: Crossing | None = None
    columns: tuple[int, ...] | None = None
    is_false: bool = False
    is_sum: bool = False
    adds_to: str | None = None

    @property
    def is_shared(self) -> bool:
        """Whether it is the same for any batch."""
        return not (self.traits or self.crossing or self.combined or self.place)


def merged(facts: Sequence[Fact]) -> Fact:
    """The fact of a value that is computed from values with these facts."""
    traits, fields, crossing, combined = Trait(0), frozenset[str](), None, None
    for fact in facts:
        if not fact.is_shared:
            traits, fields = traits | fact.traits, fields | fact.fields
            crossing, combined = crossing or fact.crossing or fact.place, combined or fact.combined
    return Fact(traits, fields, crossing, combined)


class _CrossesError(Exception):
    def __init__(self, kind: Kind = Kind.COMBINES) -> None:
        self.kind = kind


class Operations:
    """The rules for a trace with this number of `rows`, which are those of `ctx.gather` if `are_gathered`.

    `here` makes a crossing at the present equation, or gives None where the user vouches for the code.
    """

    def __init__(self, rows: int, here: Callable[[Kind], Crossing | None], *, are_gathered: bool) -> None:
        self._rows, self._here, self._are_gathered = rows, here, are_gathered

    def axis_in(self, shape: Sequence[int]) -> int | None:
        """The axis of this shape that holds the rows, if one does."""
        return next((axis for axis, size in enumerate(shape) if size and size % self._rows == 0), None)

    def constant(self, value: Any) -> Fact:
        """A constant with an axis of rows depends on their places, unless it is the same for each of them."""
        if isinstance(value, jax.Array) or (axis := self.axis_in(np.shape(value))) is None:
            return Fact()
        by_row = np.moveaxis(np.asarray(value), axis, -1)
        if (by_row == by_row[..., :1]).all():
            return Fact(is_false=by_row.dtype == bool and not by_row.any())
        if (by_row == np.arange(by_row.shape[-1])).all():
            return Fact(place=self._here(Kind.PLACE))
        by_view = by_row.reshape(*by_row.shape[:-1], -1, self._rows)  # Such as the labels of real and fake rows.
        is_even = (by_view == by_view[..., :1]).all()
        return Fact(runs=(1,) * by_view.shape[-2]) if is_even else Fact(crossing=self._here(Kind.PLACE))

    def results(self, equation: Equation, inputs: list[Fact]) -> list[Fact]:
        name = primitive_of(equation)
        if name == "optimization_barrier":
            return inputs
        if all(0 in shape_of(output) for output in equation.outvars):
            return [Fact()] * len(equation.outvars)
        if self._are_gathered and name == "add" and equation.outvars[0].aval.dtype == np.int32:
            # JAX adds their number to each index, in case that is negative.
            inputs = [Fact() if x.crossing and x.crossing.kind is Kind.COUNT and not x.traits else x for x in inputs]
        if place := self._place(equation, inputs):
            return [place]
        exempt = name.startswith(("gather", "scatter")) and self._picks_own_row(equation, inputs[1])
        if exempt:
            inputs = [inputs[0], inputs[1]._replace(place=None), *inputs[2:]]
        fact = _with_sums(name, inputs, merged(inputs))
        try:
            return [fact._replace(runs=runs) for runs in self._runs(equation, inputs, exempt)]
        except _CrossesError as error:
            if self._are_gathered and Trait.MASKED in fact.traits:  # A sum, such as their count, masks nothing more.
                fact = fact._replace(traits=fact.traits & ~Trait.MASKED) if name == "reduce_sum" else fact
                return [fact] * len(equation.outvars)
            traits = fact.traits | Trait.NOISE if error.kind is Kind.DRAWS else fact.traits
            fact = fact._replace(traits=traits, crossing=fact.crossing or self._here(error.kind))
            return [fact] * len(equation.outvars)

    def _place(self, equation: Equation, inputs: list[Fact]) -> Fact | None:
        """Follows `arange(len(x))` on its way into `x[arange(len(x)), labels]`."""
        name, params, shape = primitive_of(equation), equation.params, shape_of(equation.outvars[0])
        if name == "iota" and not self._are_gathered:  # Real rows keep their places among the gathered ones.
            return Fact(place=self._here(Kind.PLACE)) if self.axis_in([shape[params["dimension"]]]) == 0 else None
        if not any(fact.place for fact in inputs):
            return None
        if name == "select_n" and inputs[0].is_false:
            return inputs[1]
        first, own = inputs[0], shape_of(equation.invars[0])
        if name in COPIES and self._size_in(own) == self._size_in(shape) and (not first.columns or own == shape):
            return first if name != "reshape" or _without_ones(own) == _without_ones(shape) else None
        is_sign_test = name == "lt" and np.all(getattr(equation.invars[1], "val", 1) == 0)
        if is_sign_test and first.columns is None:
            return Fact(is_false=True)
        if name == "concatenate" and params["dimension"] == len(shape) - 1 and shape[-1] == len(inputs):
            columns = tuple(n for n, fact in enumerate(inputs) if fact.place and fact.columns is None)
            others = [fact for n, fact in enumerate(inputs) if n not in columns]
            runs, *more = {fact.runs for fact in others} - {None} or [None]
            if columns and not more:
                return merged(others)._replace(place=inputs[columns[0]].place, columns=columns, runs=runs)
        return None

    def _picks_own_row(self, equation: Equation, indices: Fact) -> bool:
        operand, own = shape_of(equation.invars[0]), shape_of(equation.invars[1])
        if (axis := self.axis_in(operand)) is None or axis not in (axes := indexed_axes(equation)):
            return False
        if self._are_gathered and Trait.INDEX in indices.traits:  # It points at real rows.
            return True
        columns = tuple(range(len(axes))) if indices.columns is None else indices.columns
        is_one_row = equation.params.get("slice_sizes", [1] * len(operand))[axis] == 1
        return bool(indices.place) and columns == (axes.index(axis),) and is_one_row and operand[axis] in own

    def _size_in(self, shape: Sequence[int]) -> int | None:
        axis = self.axis_in(shape)
        return None if axis is None else shape[axis]

    def _runs(self, equation: Equation, inputs: list[Fact], picks_own_row: bool) -> list[Runs | None]:
        """The layout of each output. It raises unless each of their entries depends on one row alone."""
        name, params, shapes = primitive_of(equation), equation.params, list(map(shape_of, equation.outvars))
        is_draw = name.startswith("random_") and name != "random_fold_in"
        if is_draw and self._size_in(shapes[0]) != self._size_in(shape_of(equation.invars[0])):
            raise _CrossesError(Kind.DRAWS)
        if any(0 not in shape and math.prod(shape) % self._rows**2 == 0 for shape in shapes):
            raise _CrossesError  # Each row meets each.
        held = []
        for number, (fact, shape) in enumerate(zip(inputs, map(shape_of, equation.invars), strict=True)):
            if (axis := self.axis_in(shape)) is not None:
                if (axes := spanned(equation, number)) is None:
                    raise _CrossesError(Kind.UNKNOWN)
                if axis in axes and not (picks_own_row and number == 0):
                    raise _CrossesError
                held.append((fact.runs, shape, axis))
        sizes = [self._size_in(shape) for shape in shapes]
        if not held:
            if any(sizes) and name not in ("broadcast_in_dim", "empty", "empty2", "iota", "tile"):
                raise _CrossesError(Kind.PLACE)
            return [None] * len(shapes)
        if picks_own_row and self._are_gathered:
            return [None] * len(shapes)
        if not all(sizes):
            raise _CrossesError
        runs, shape, axis = held[0]
        if name == "reshape":
            return [self._reshaped(runs, shape, shapes[0], params["dimensions"])]
        if name == "concatenate" and params["dimension"] == axis:
            return [tuple(itertools.chain(*(self._known(runs, shape[axis]) for runs, shape, _ in held)))]
        if name == "tile" and runs:
            return [runs * params["reps"][axis]]
        if name == "slice" and shape[axis] != sizes[0]:
            step = (params["strides"] or [1] * len(shape))[axis]
            return [self._cut(runs, params["start_indices"][axis], params["limit_indices"][axis], step)]
        if name == "split" and params["axis"] == axis:
            ends = itertools.pairwise([0, *itertools.accumulate(params["sizes"])])
            return [self._cut(runs, start, stop, 1) for start, stop in ends]
        if name == "conv_general_dilated" and axis == params["dimension_numbers"][0][1]:
            if params["feature_group_count"] % self._rows or any(runs and len(runs) > 1 for runs, *_ in held):
                raise _CrossesError
            return [self._known(None, sizes[0] or 0)]
        layouts = {runs for runs, *_ in held} - {None}
        if len(layouts) > 1 or (layouts and len({*sizes, *(shape[axis] for _, shape, axis in held)}) > 1):
            raise _CrossesError
        return [next(iter(layouts), None)] * len(shapes)

    def _known(self, runs: Runs | None, size: int) -> Runs:
        return runs or (size // self._rows,)

    def _cut(self, runs: Runs | None, start: int, stop: int, step: int) -> Runs | None:
        if runs is None:
            return None
        if step > 1 and len(runs) == 1 and runs[0] % step == 0 and start < step and stop > runs[0] * self._rows - step:
            return (runs[0] // step,)
        ends = [0, *itertools.accumulate(run * self._rows for run in runs)]
        if step > 1 or start not in ends or stop not in ends:
            raise _CrossesError
        return runs[ends.index(start) : ends.index(stop)]

    def _reshaped(self, runs: Runs | None, old: Sequence[int], new: Sequence[int], order: Any) -> Runs | None:
        old = old if order is None else [old[axis] for axis in order]
        was, now = self.axis_in(old) or 0, self.axis_in(new) or 0
        if runs is None and old[was] % new[now] == 0:
            return None
        # In memory, the runs follow one another once for each entry of the axes before theirs.
        passes, new_passes, width = math.prod(old[:was]), math.prod(new[:now]), math.prod(new[now + 1 :])
        flat = [run * math.prod(old[was + 1 :]) for run in self._known(runs, old[was])]
        shared = math.gcd(passes, new_passes)
        flat, groups = flat * (passes // shared), new_passes // shared
        first = flat[: len(flat) // groups]
        if first * groups != flat or any(run % width for run in first):
            raise _CrossesError
        return tuple(run // width for run in first)


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _with_sums(name: str, inputs: list[Fact], fact: Fact) -> Fact:
    """Follows unchanged weights, and results of `ctx.sum` on their way into `variable += ...`."""
    if name in COPIES:
        return fact._replace(copy_of=inputs[0].copy_of, is_sum=inputs[0].is_sum, adds_to=inputs[0].adds_to)
    if not any(each.is_sum for each in inputs):
        return fact
    others = [each for each in inputs if not each.is_sum]
    if name in ("add", "sub") and others and (name == "add" or others[0] is inputs[0]):
        return fact._replace(adds_to=others[0].copy_of or others[0].adds_to)
    is_scaled = len(others) == 1 and others[0].is_shared and (name == "mul" or (name == "div" and inputs[0].is_sum))
    return fact._replace(is_sum=is_scaled or (not others and name in ("add", "neg", "reduce_sum", "slice", "sub")))
