"""`torch.autograd.Function`s. A trace keeps only their forward pass, so it gets a mark that names the backward."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torch.utils.checkpoint

from jaxpar._errors import InputError, users_line

_APPLY = vars(torch.autograd.Function)["apply"]
_backwards: list[Callable[..., Any]] = []  # An operation's arguments can't hold a function, so it has its number.


@torch.library.custom_op("jaxpar::with_backward", mutates_args=())
def _marked(result: torch.Tensor, inputs: list[torch.Tensor], kept: list[torch.Tensor], number: int) -> torch.Tensor:
    return result.clone()


_marked.register_fake(lambda result, *_: torch.empty_like(result))


class _Backward(torch.nn.Module):
    """From the result's gradient and the tensors that `ctx` kept, to the gradients of the arguments at `places`."""

    def __init__(self, function: Any, settings: dict[str, Any], names: list[str], places: list[int]) -> None:
        super().__init__()
        self.function, self.settings, self.names, self.places = function, settings, names, places

    def forward(self, gradient: torch.Tensor, kept: Sequence[torch.Tensor]) -> list[Any]:
        own = dict(zip(self.names, kept, strict=False)) | {"saved_tensors": tuple(kept[len(self.names) :])}
        found = self.function.backward(SimpleNamespace(**self.settings, **own), gradient)
        return [(found if isinstance(found, tuple) else (found,))[place] for place in self.places]


def traced_apply(function: Any, *args: Any) -> Any:
    """Stands in for `Function.apply` while a module is traced."""
    if function is torch.utils.checkpoint.CheckpointFunction:  # Its job is that of the trainer's `remat`.
        return args[0](*args[2:])
    if function.__module__.startswith("torch._"):  # It belongs to one operation, which the trace will name.
        return _APPLY.__get__(None, function)(*args)
    learns = tuple(torch.is_tensor(x) and x.is_floating_point() for x in args)
    saved: list[Any] = []
    ctx = SimpleNamespace(needs_input_grad=learns, save_for_backward=lambda *tensors: saved.extend(tensors))
    if function.setup_context is torch.autograd.Function.setup_context:
        result = function.forward(ctx, *args)
    else:
        function.setup_context(ctx, args, result := function.forward(*args))
    if not all(map(torch.is_tensor, (result, *saved))):
        raise InputError(
            f"{function.__name__} at {users_line()} must return one tensor, and save only tensors. Split it, or write "
            "it with detach(): `x + (f(x) - x).detach()` has the value of f and the gradient of x."
        )
    tensors = {name: value for name, value in vars(ctx).items() if torch.is_tensor(value)}
    settings, places = {k: x for k, x in vars(ctx).items() if k not in tensors}, [n for n, x in enumerate(learns) if x]
    _backwards.append(_Backward(function, settings, list(tensors), places).eval())
    return _marked(result, [args[place] for place in places], [*tensors.values(), *saved], len(_backwards) - 1)


def with_backward(
    site: Any, result: jax.Array, inputs: list[jax.Array], kept: list[jax.Array], number: int
) -> jax.Array:
    def backward(known: Any, gradient: jax.Array) -> tuple[None, list[jax.Array], None]:
        if isinstance(_backwards[number], _Backward):
            _backwards[number] = site.wrap(_backwards[number])
        found = zip(_backwards[number](gradient, known[1]), known[0], strict=True)
        return None, [jnp.zeros_like(x) if each is None else each.astype(x.dtype) for each, x in found], None

    own = jax.custom_vjp(lambda result, inputs, kept: result)
    own.defvjp(lambda result, *known: (result, known), backward)
    return own(result, inputs, kept)
