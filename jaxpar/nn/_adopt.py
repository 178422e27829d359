"""Gives the stock layers in a step's private copy of a model the behaviour of jaxpar's.

NNX and Equinox layers change class. Linen's are made as the model runs, so their calls are intercepted. Equinox is
never imported here, since a program that has such a model has imported it.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

import flax
import jax
import jax.numpy as jnp
from flax import core, linen, nnx
from jax.typing import DTypeLike

from jaxpar._errors import InputError
from jaxpar._trees import PyTree
from jaxpar.nn._batch_norm import BatchNorm, NormWeights, Variance, batch_statistics, momentum_of, normalise
from jaxpar.nn._dropout import AttentionByRow, Dropout, drop_by_row
from jaxpar.parallel import Holds, current_rows, sum_type

ModuleT = TypeVar("ModuleT", bound=nnx.Module)
_TRAINING = "jaxpar_training"
_ADAPTED = (linen.BatchNorm, linen.Dropout, linen.MultiHeadDotProductAttention)
_BATCH_NORM, _DROPOUT, _ATTENTION = (inspect.unwrap(layer.__call__) for layer in _ADAPTED)


def pin_eval(module: ModuleT) -> ModuleT:
    """Keeps a part of a model in eval mode while the rest trains: no dropout, and fixed batch statistics.

    Its parameters still learn, unless the trainer's `trainable` leaves them out. Returns `module`.
    """
    if not isinstance(module, nnx.Module):
        raise InputError("pin_eval takes an NNX module. In Linen, give that part its own train=False.")
    for _, part in nnx.iter_modules(module):
        part.pinned_eval = True  # type: ignore[attr-defined]
    module.eval()
    return module


@dataclass(frozen=True)
class Mode:
    """How a step wants its layers to run. A `dtype` or `convolution` of None leaves them their own."""

    training: bool
    dtype: DTypeLike | None
    convolution: Callable[..., Any] | None

    def set_type(self, layer: Any) -> None:
        """Gives a layer the compute type unless it has a type of its own. float64 also replaces float32."""
        own, widens = vars(layer).get("dtype", False), self.dtype == jnp.float64
        if self.dtype is not None and (own is None or (widens and own in (jnp.float32, "float32"))):
            vars(layer)["dtype"] = self.dtype
            # A cell makes its first carry in the parameters' type, and a scan needs it to stay the same.
            is_cell = isinstance(layer, nnx.RNNCellBase | linen.RNNCellBase)
            if is_cell and (widens or isinstance(layer, nnx.SimpleCell | linen.SimpleCell)):
                vars(layer)["param_dtype"] = self.dtype


def adopt(model: nnx.Module, mode: Mode) -> None:
    """Changes the model in place: sets its mode and compute type, and makes stock layers behave like jaxpar's."""
    if mode.training:
        model.train()
    else:
        model.eval()
    part: Any
    for _, part in list(nnx.iter_modules(model)):
        if mode.training and getattr(part, "pinned_eval", False):
            part.eval()
        if not mode.training and isinstance(part, nnx.BatchNorm | nnx.Dropout | nnx.MultiHeadAttention):
            vars(part)["pinned_eval"] = True  # Even against an argument of the call, such as a default train=True.
        mode.set_type(part)
        for stock, ours in ((nnx.BatchNorm, BatchNorm), (nnx.Dropout, Dropout)):
            if isinstance(part, stock) and not isinstance(part, ours):
                object.__setattr__(part, "__class__", ours if type(part) is stock else _rebased(type(part), ours))
        if mode.convolution and vars(part).get("conv_general_dilated") is jax.lax.conv_general_dilated:
            part.conv_general_dilated = mode.convolution
        if isinstance(part, nnx.MultiHeadAttention) and part.dropout_rate > 0:
            part.attention_fn = AttentionByRow(part.attention_fn)
            if getattr(part, "pinned_eval", False):
                part.dropout_rate = 0.0


@functools.cache
def _rebased(subclass: type, ours: type) -> type:
    """A user's subclass of a stock layer, with its `super()` calls led to ours."""
    return type(subclass)(subclass.__name__, (subclass, ours), {})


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
