"""Turns a private copy of a user's model into one that keeps jaxpar's promises."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax.typing import DTypeLike

from jaxpar._errors import InputError
from jaxpar.nn._batch_norm import BatchNorm
from jaxpar.nn._dropout import AttentionByRow, Dropout

ModuleT = TypeVar("ModuleT", bound=nnx.Module)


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
        if (
            mode.convolution
            and isinstance(part, nnx.Conv)
            and part.conv_general_dilated is jax.lax.conv_general_dilated
        ):
            part.conv_general_dilated = mode.convolution
        if isinstance(part, nnx.MultiHeadAttention) and part.dropout_rate > 0:
            part.attention_fn = AttentionByRow(part.attention_fn)
            if getattr(part, "pinned_eval", False):
                part.dropout_rate = 0.0


@functools.cache
def _rebased(subclass: type, ours: type) -> type:
    """A user's subclass of a stock layer, with its `super()` calls led to ours."""
    return type(subclass)(subclass.__name__, (subclass, ours), {})
