"""What is known of one value in an abstract trace."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

UNEVEN = -1


class Trait(enum.Flag):
    LOCAL = enum.auto()  # It depends on the rows that this device holds.
    MIXED = enum.auto()  # It combines different ones of those rows, or depends on their number.
    COMBINED = enum.auto()  # It depends on `ctx.gather`, `ctx.sum` or `ctx.mean`.
    NOISE = enum.auto()  # It depends on a draw that has an axis of rows but no key for each.
    PLACE = enum.auto()  # It depends on where a row sits among the local ones, other than as an index.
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
