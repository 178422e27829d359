"""Several train steps in one dispatch, for steps so short that the host's work around each would be felt."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxpar._backend._convolution import CHANNELS_LAST
from jaxpar.data._batch import STRETCH_STEPS, Batch, layout_of
from jaxpar.metrics._totals import Totals
from jaxpar.steps._state import TrainState

_SHORT_OPERATIONS = 1e9  # About ten milliseconds of a CPU.

Step = Callable[[TrainState, Batch], tuple[TrainState, Totals]]


def is_short(step: core.Jaxpr) -> bool:
    """Judged from the program, not by a clock, so that every host and every rerun decides alike."""
    return _operations(step) <= _SHORT_OPERATIONS


def _operations(jaxpr: core.Jaxpr) -> float:
    return sum(_operations_of(equation) for equation in jaxpr.eqns)


def _operations_of(equation: core.JaxprEqn) -> float:
    name, params = equation.primitive.name, equation.params
    # Inside a loop, XLA's CPU convolutions in any other layout run ten times slower.
    if name == "while" or (name == "conv_general_dilated" and params["dimension_numbers"] != CHANNELS_LAST):
        return math.inf
    if inner := list(core.jaxprs_in_params(params)):
        return params.get("length", 1) * sum(map(_operations, inner))
    results = sum(math.prod(getattr(result.aval, "shape", ())) for result in equation.outvars)
    if name == "dot_general":
        left = getattr(equation.invars[0].aval, "shape", ())
        return 2 * results * math.prod(left[axis] for axis in params["dimension_numbers"][0][0])
    if name == "conv_general_dilated":
        return 2 * results * math.prod(getattr(equation.invars[1].aval, "shape", ())[:-1])
    return results


def take_steps(step: Step, state: TrainState, stretch: Batch, count: jax.Array) -> tuple[TrainState, Totals]:
    """Runs `step` on the first `count` batches of a stretch. The metrics have one row per step.

    The count is an argument, so one program serves stretches of every length and a resumed run repeats its rounding.
    """
    layout = layout_of(stretch)

    def batch(number: jax.Array | int) -> Batch:
        def rows(slots: jax.Array) -> jax.Array:
            by_device = slots.reshape(layout.devices, STRETCH_STEPS, layout.device_slots, *slots.shape[1:])
            return jax.lax.dynamic_index_in_dim(by_device, number, 1).reshape(layout.slots, *slots.shape[1:])

        return jax.tree.map(rows, stretch)

    def one(number: jax.Array, carry: tuple[TrainState, Totals]) -> tuple[TrainState, Totals]:
        state, totals = step(carry[0], batch(number))
        return state, jax.tree.map(lambda rows, row: rows.at[number].set(row), carry[1], totals)

    like = jax.eval_shape(step, state, batch(0))[1]
    unset = jax.tree.map(lambda vector: jnp.zeros((STRETCH_STEPS, *vector.shape), vector.dtype), like)
    return jax.lax.fori_loop(0, count, one, (state, unset))
