"""A schedule-free optimizer trains one set of weights and is meant to be judged by another, which its state gives."""

from collections.abc import Iterable, Mapping
from typing import Any


def evaluation_inputs(weights: Iterable[str], state: Iterable[str]) -> dict[str, tuple[str, str]]:
    """For each weight that such an optimizer updates, the names of its `z` and of `b1` in the optimizer's state."""
    state = set(state)
    roots = [name.removesuffix("weight_sum") for name in state if name.endswith("weight_sum")]
    return {
        weight: (f"{root}z/{weight}", f"{root}b1")
        for weight in weights
        for root in roots
        if {f"{root}z/{weight}", f"{root}b1"} <= state
    }


def evaluation_weights(
    weights: Mapping[str, Any], state: Mapping[str, Any], inputs: Mapping[str, tuple[str, str]]
) -> dict[str, Any]:
    """Of the weights that have `inputs`. The training weights are `b1 * these + (1 - b1) * z`."""
    return {
        name: ((weights[name] - (1 - state[b1]) * state[z]) / state[b1]).astype(weights[name].dtype)
        for name, (z, b1) in inputs.items()
    }
