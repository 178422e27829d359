"""Hands train steps to the devices. On a CPU, a *stretch* of short steps goes in one dispatch, to spare the host."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpar._jaxpr import Program, operations_of
from jaxpar._trees import PyTree
from jaxpar.backend import CHANNELS_LAST
from jaxpar.parallel import Batch, Placement

_STRETCH_STEPS = 16
_SHORT_OPERATIONS = 1e9  # About ten milliseconds of a CPU.
_SMALL_BATCH_BYTES = 1 << 19  # On one device.
_SMALL_METRICS_BYTES = 1 << 18
_FEW_ARRAYS = 512  # XLA takes quadratic time to compile a loop over many more.


class Dispatcher:
    """Runs `step`, a jitted `(state, batch) -> (state, metrics)`. `compile_` is the function that jitted it."""

    def __init__(self, step: Any, compile_: Callable[[Any], Any], placement: Placement, *, stretches: bool) -> None:
        self._step, self._placement, self._stretches = step, placement, stretches

        def train_steps(state: PyTree, stretch: Batch, count: jax.Array) -> tuple[PyTree, PyTree]:
            return _take_steps(step, state, stretch, count)

        self._stretch, self._is_short = compile_(train_steps), functools.lru_cache(maxsize=8)(is_short)

    def room(self, state: PyTree, batch: Batch) -> int:
        """How many host batches like this one a dispatch takes at most."""
        if not self._stretches or len(jax.tree.leaves(state)) > _FEW_ARRAYS:
            return 1
        if _bytes_of(batch) > _SMALL_BATCH_BYTES * len(self._placement.devices):
            return 1
        traced = self._step.trace(state, self._placement.place_rows(batch))
        is_small = _bytes_of(traced.out_info[1]) <= _SMALL_METRICS_BYTES  # A stretch holds those of all its steps.
        return _STRETCH_STEPS if is_small and self._is_short(traced.jaxpr.jaxpr) else 1

    def run(self, state: PyTree, batches: Sequence[Batch], room: int) -> tuple[PyTree, PyTree]:
        """The state after these steps, and their metrics, which have a leading axis if `room` is above 1."""
        if room == 1:
            return self._step(state, self._placement.place_rows(batches[0]))
        return self._stretch(state, self._placement.place_stacked(batches, room), np.int32(len(batches)))


def _bytes_of(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def is_short(step: Program) -> bool:
    """Judges from the program and not by a clock, so that every host and every rerun decides alike."""
    # Inside a loop, XLA's CPU convolutions in any other layout run ten times slower.
    return operations_of(step, CHANNELS_LAST) <= _SHORT_OPERATIONS


def _take_steps(step: Any, state: PyTree, stretch: Batch, count: jax.Array) -> tuple[PyTree, PyTree]:
    """The count is an argument, so one program serves stretches of every length and a resumed run rounds alike."""

    def batch(number: jax.Array | int) -> Batch:
        return jax.tree.map(lambda steps: jax.lax.dynamic_index_in_dim(steps, number, keepdims=False), stretch)

    def one(number: jax.Array, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        state, metrics = step(carry[0], batch(number))
        return state, jax.tree.map(lambda rows, row: rows.at[number].set(row), carry[1], metrics)

    like = jax.eval_shape(step, state, batch(0))[1]
    unset = jax.tree.map(lambda vector: jnp.zeros((_STRETCH_STEPS, *vector.shape), vector.dtype), like)
    return jax.lax.fori_loop(0, count, one, (state, unset))
