"""What a classifier tells apart."""

from collections.abc import Sequence

import numpy as np

from jaxpar._errors import InputError, check_count

Classes = int | Sequence[str]


def class_names(classes: Classes | None) -> tuple[str, ...]:
    """A count gives classes that are named by their numbers, and None gives none."""
    if classes is None:
        return ()
    if isinstance(classes, int | np.integer):
        check_count("classes", classes)
        return tuple(map(str, range(classes)))
    if isinstance(classes, str) or not hasattr(classes, "__len__") or not len(classes):
        raise InputError(f"classes must be a count or a list of names, not {classes!r}.")
    return tuple(map(str, classes))


def keeps_head(stored: Sequence[str], wanted: Classes | None) -> bool:
    """Whether a stored head is the one that was asked for."""
    if wanted is None:
        return True
    names = class_names(wanted)
    return len(names) == len(stored) if isinstance(wanted, int | np.integer) else names == tuple(stored)


def labels_for_config(names: Sequence[str]) -> dict[str, object]:
    if not names:
        return {}
    return {"id2label": dict(enumerate(names)), "label2id": {name: number for number, name in enumerate(names)}}
