"""Reads examples as the loader would, twice."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxpar._errors import InputError
from jaxpar._trees import PyTree, named_leaves
from jaxpar.data import Collate, Plan, _collate, read, source_of, why_unreadable
from jaxpar.tools.check._report import Outcome

_EXAMPLES = 64  # Enough to meet a transform that acts one time in ten.
_FIX = (
    "A transform uses a global generator (np.random, random, torch), keeps one of its own, or changes its source in "
    "place. Wrap it in jaxpar.data.map(source, fn), and draw only from the rng that fn(example, rng) is given."
)


def load(source: Any, plan: Plan, seed: int, collate: Collate | None) -> PyTree:
    examples, source = [], source_of(plan, source)
    for index, position in zip(plan.indices.tolist(), plan.positions.tolist(), strict=True):
        try:
            examples.append(read(source, index, (seed, plan.epoch, position)))
        except Exception as error:
            raise InputError(f"{why_unreadable(source, index, error)}\nRepair or remove it.") from error
    if collate:
        return _collate.checked(collate(examples), len(examples))
    return _collate.stack(examples, plan.indices.tolist())


def compare_loads(source: Any, first_plan: Plan, later: Iterator[Plan], seed: int, collate: Collate | None) -> Outcome:
    comparison = "two loads of the same examples"
    steps = max(_EXAMPLES // len(first_plan.indices), 1)
    for plan in (first_plan, *itertools.islice(later, steps - 1)):
        first = {name: np.array(x) for name, x in named_leaves(load(source, plan, seed, collate)).items()}
        again = named_leaves(load(source, plan, seed, collate))
        for name in dict.fromkeys([*first, *again]):
            for row, index in enumerate(plan.indices):
                if not (name in first and name in again and _same(first[name][row], again[name][row])):
                    field = f"The field {name!r}" if name else "The array"
                    return Outcome(comparison, f"{field} of example {index} differs.\n{_FIX}")
    return Outcome(comparison)


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    return one.shape == other.shape and one.tobytes() == other.tobytes()
