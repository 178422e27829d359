"""Gives Linen's stock layers the behaviour of jaxpar's. They are made as the model runs, so calls are intercepted."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import flax
import jax
import jax.numpy as jnp
from flax import core, linen

from jaxpar._errors import InputError
from jaxpar.nn._adopt import Mode
from jaxpar.nn._batch_norm import NormWeights, normalise
from jaxpar.nn._dropout import AttentionByRow, drop_by_row
from jaxpar.parallel import current_rows

_TRAINING = "jaxpar_training"
_ADAPTED = (linen.BatchNorm, linen.Dropout, linen.MultiHeadDotProductAttention)
_BATCH_NORM, _DROPOUT, _ATTENTION = (inspect.unwrap(layer.__call__) for layer in _ADAPTED)


def bind_for_step(module: linen.Module, variables: Any, streams: Any, mode: Mode) -> linen.Module:
    """`module.bind`, with a flag that inner scopes inherit and those of `apply` lack."""
    return module.copy(parent=core.bind(variables, streams, core.DenyList("params"), {_TRAINING: mode.training}))


def _stock_method(layer: linen.Module, context: Any) -> Any:
    """The function that is being called. Stock layers are known by it, so one that hides it is refused."""
    method = getattr(context.orig_method, "func", None)
    for stock, known in zip(_ADAPTED, (_BATCH_NORM, _DROPOUT, _ATTENTION), strict=True):
        is_stock_call = context.method_name == "__call__" and type(layer).__call__ is stock.__call__
        if is_stock_call and method is not known:
            raise RuntimeError(
                f"jaxpar can't recognise Linen's {stock.__name__} in flax {flax.__version__}, so padding would reach "
                "it. Install a flax that jaxpar's requirements allow, and don't patch the layer's __call__."
            )
    return method


def adopt_linen(mode: Mode, model: Any) -> AbstractContextManager[None]:
    """Evaluation puts every layer in eval mode. Training does so only for those that the model itself puts there."""
    return linen.intercept_methods(functools.partial(_intercept, mode, isinstance(model, linen.Module)))


def _intercept(mode: Mode, is_bound: bool, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    if layer.scope is None or layer.is_initializing():
        return call(*args, **kwargs)
    method, training = _stock_method(layer, context), layer.scope.flags.get(_TRAINING, mode.training)
    # The layer is a clone that belongs to this trace, so the user's own module keeps its fields.
    mode.set_type(layer)
    if isinstance(layer, linen.RNN):
        mode.set_type(layer.cell)
    if isinstance(layer, linen.SimpleCell) and layer.param_dtype in (jnp.bfloat16, jnp.float16):
        vars(layer)["param_dtype"] = jnp.float32  # The carry is made; Flax now traces an initialiser that needs this.
    if mode.convolution and isinstance(layer, linen.Conv) and layer.conv_general_dilated is None:
        vars(layer)["conv_general_dilated"] = mode.convolution
    if method is _BATCH_NORM:
        if training and is_bound and _TRAINING not in layer.scope.flags and layer.is_mutable_collection("batch_stats"):
            raise InputError("Batch statistics that `apply` updates are lost. In the loss, call model(x) instead.")
        return _batch_norm(layer, training, *args, **kwargs)
    if method is _DROPOUT:
        return _dropout(layer, training, *args, **kwargs)
    if method is _ATTENTION and layer.dropout_rate > 0:
        deterministic = bool(not training or layer.deterministic or kwargs.get("deterministic"))
        settings = {"deterministic": deterministic, "attention_fn": AttentionByRow(layer.attention_fn)}
        return _call_with(layer, settings, lambda: call(*args, **{**kwargs, "deterministic": None}))
    return call(*args, **kwargs)


def _call_with(layer: linen.Module, settings: dict[str, Any], call: Callable[[], Any]) -> Any:
    own = {name: getattr(layer, name) for name in settings}
    vars(layer).update(settings)
    try:
        return call()
    finally:
        vars(layer).update(own)


def _batch_norm(
    layer: linen.BatchNorm,
    training: bool,
    x: jax.Array,
    use_running_average: bool | None = None,
    *,
    mask: jax.Array | None = None,
) -> jax.Array:
    training = training and not (use_running_average or layer.use_running_average)
    if not layer.has_variable("batch_stats", "mean"):
        raise InputError(f"The batch norm {'/'.join(layer.path)} has no batch_stats. Bind all that module.init gave.")
    weights = NormWeights(*map(layer.get_variable, ("batch_stats",) * 2 + ("params",) * 2, NormWeights._fields))
    y, weights = normalise(layer, x, linen.meta.unbox(weights), mask, training=training)
    if training:
        layer.put_variable("batch_stats", "mean", weights.mean)
        layer.put_variable("batch_stats", "var", weights.var)
    return y


def _dropout(
    layer: linen.Dropout,
    training: bool,
    inputs: jax.Array,
    deterministic: bool | None = None,
    rng: jax.Array | None = None,
) -> jax.Array:
    if not training or deterministic or layer.deterministic or layer.rate == 0:
        return inputs
    if layer.rate == 1:
        return jnp.zeros_like(inputs)
    rows = current_rows()
    assert rows is not None
    if rng is None and (layer.has_rng(layer.rng_collection) or layer.has_rng("params")):
        rng = layer.make_rng(layer.rng_collection)
    return drop_by_row(layer, inputs, rows, rng)
