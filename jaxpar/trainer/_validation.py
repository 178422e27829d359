"""The three forms of `fit`'s `val`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxpar._activity import doing
from jaxpar._errors import InputError
from jaxpar.cluster import on_first_rank
from jaxpar.data import Mixture, as_source, is_array, is_field, quick_fingerprint

Scores = Mapping[str, float]


class Validation(NamedTuple):
    """
    Attributes:
        score: Scores the model now, with keys that start with "val/".
    """

    score: Callable[[], dict[str, float]]
    fingerprint: Callable[[], dict[str, str]]


def validation_of(val: Any, ask: Callable[[Any], Any], evaluate: Callable[[Any], Scores]) -> Validation:
    """Bad data is refused at once. `ask` calls a function of the user's, and `evaluate` scores data."""
    if callable(val) and not hasattr(val, "__getitem__"):

        def custom() -> dict[str, float]:
            with doing("running the val function", slow=True):
                scores = ask(val)
            # Rank 0's answer counts, so that all hosts agree on the best checkpoint and on stopping.
            return on_first_rank(lambda: _prefixed("val", scores))

        return Validation(custom, lambda: {"sets": "a function"})
    named = {f"val/{name}": data for name, data in val.items()} if _holds_data_sets(val) else {"val": val}
    sources = {prefix: as_source(data) for prefix, data in named.items()}
    if any(isinstance(source, Mixture) for source in sources.values()):
        raise InputError("A mixture has no end, so it can't be val. Pass a dict of its sources.")

    def score() -> dict[str, float]:
        return {k: x for prefix, source in sources.items() for k, x in _prefixed(prefix, evaluate(source)).items()}

    def fingerprint() -> dict[str, str]:
        digests = {f"{prefix} {k}": x for prefix, each in sources.items() for k, x in quick_fingerprint(each).items()}
        return {"sets": "data", **digests}

    return Validation(score, fingerprint)


def _holds_data_sets(val: Any) -> bool:
    """Tells `{"clean": data, "noisy": data}` from `{"image": array, "label": array}`."""

    def is_column(value: Any) -> bool:
        return is_array(value) or is_field(value) or (isinstance(value, list) and is_array(value[0]))

    return isinstance(val, Mapping) and bool(val) and not any(is_column(value) for value in val.values())


def _prefixed(prefix: str, scores: Any) -> dict[str, float]:
    if not isinstance(scores, Mapping) or any(np.ndim(value) or isinstance(value, str) for value in scores.values()):
        raise InputError(f"A val function must return a dict of numbers, such as {{'mAP': 0.8}}, not {scores!r}.")
    return {f"{prefix}/{name}": float(value) for name, value in scores.items()}
