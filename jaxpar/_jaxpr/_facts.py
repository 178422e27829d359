"""What `Flow` knows about one value of a program, and the markers by which traced code tells it more."""

import enum
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import ad, batching

from jaxpar._errors import users_line
from jaxpar._jaxpr._nesting import Equation
from jaxpar._jaxpr._programs import Frames, scope_of

_VOUCHED = "jaxpar_row_by_row"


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
