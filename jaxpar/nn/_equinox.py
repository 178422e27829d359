"""Equinox's modules as a step needs them. Equinox is never imported here: a program that has such a model has it."""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp

from jaxpar._trees import PyTree
from jaxpar.nn._batch_norm import Variance, batch_statistics, momentum_of
from jaxpar.parallel import Holds, current_rows, sum_type


def _equinox() -> Any:
    return sys.modules.get("equinox")


def is_module(node: object) -> bool:
    return _equinox() is not None and isinstance(node, _equinox().Module)


def is_state(node: object) -> bool:
    return _equinox() is not None and isinstance(node, _equinox().nn.State)


def without_state(result: Any) -> tuple[Any, Any]:
    """Splits what a function returned into its result and the Equinox `State` that came last, if one did."""
    if type(result) is tuple and len(result) > 1 and is_state(result[-1]):
        return result[0] if len(result) == 2 else result[:-1], result[-1]
    return result, None


def adopt_equinox(model: PyTree, *, training: bool) -> PyTree:
    """Evaluation puts every layer in inference mode. Training leaves each in the mode that the user gave it."""
    if not training:
        return _equinox().nn.inference_mode(model)

    def is_norm(node: object) -> bool:
        return isinstance(node, _equinox().nn.BatchNorm)

    def adopted(node: Any) -> Any:
        if not is_norm(node):
            return node
        kind: Any = type(node)
        layer: Any = object.__new__(_synced(kind))
        vars(layer).update(vars(node))
        return layer

    return jax.tree.map(adopted, model, is_leaf=is_norm)


@functools.cache
def _synced(kind: type) -> type:
    """The stock layer over the real rows of all devices, or a user's subclass with its `super()` calls led there."""
    stock = _equinox().nn.BatchNorm
    if kind is not stock:
        return type(kind)(kind.__name__, (kind, _synced(stock)), {})

    def call(layer: Any, x: jax.Array, state: Any, *, key: Any = None, inference: bool | None = None) -> Any:
        if layer.inference if inference is None else inference:
            return stock.__call__(layer, x, state, inference=True)
        return _train_batch_norm(layer, x, state)

    return type(stock)("BatchNorm", (stock,), {"__call__": call})


def _train_batch_norm(layer: Any, x: jax.Array, state: Any) -> tuple[jax.Array, Any]:
    """In "ema" mode Equinox normalises by the updated averages, which start at the first batch's; else by the batch."""
    rows, by_average = current_rows(), layer.mode == "ema"
    assert rows is not None
    index = layer.ema_state_index if by_average else layer.batch_state_index
    old, where = state.get(index), rows.locate(x, "BatchNorm's input")
    if where.holds is Holds.UNKNOWN:
        x, used = where.marked, old
        new: tuple[jax.Array, ...] = rows.sites.statistics(old[0], old[1])
    else:
        wide = x.astype(sum_type(x.dtype))
        *found, _ = batch_statistics(wide, [0], None, rows, where, layer.axis_name, Variance.CENTRED)
        found, momentum = [each.reshape(-1) for each in found], momentum_of(layer.momentum, rows, wide.dtype)
        new = tuple(momentum * kept + (1 - momentum) * each for kept, each in zip(old, found, strict=True))
        if by_average:
            is_first = state.get(layer.ema_first_time_index)
            new = tuple(jnp.where(is_first, each, mean) for each, mean in zip(found, new, strict=True))
            state = state.set(layer.ema_first_time_index, jnp.zeros_like(is_first))
        else:
            state = state.set(layer.batch_counter, state.get(layer.batch_counter) + 1)
        used = new if by_average else found

    def by_channel(vector: jax.Array) -> jax.Array:
        return vector.reshape(-1, *[1] * (x.ndim - 1))

    y = (x - by_channel(used[0])) * jax.lax.rsqrt(by_channel(used[1]) + layer.eps)
    if layer.channelwise_affine:
        y = y * by_channel(layer.weight) + by_channel(layer.bias)
    kept = tuple(each.astype(was.dtype) for each, was in zip(new, old, strict=True))
    return y.astype(jnp.result_type(x, *jax.tree.leaves(layer.weight))), state.set(index, kept)
