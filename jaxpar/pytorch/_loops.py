"""A module's loops. A trace repeats the body of Python's, so those have a limit. `torch.while_loop` stays a loop."""

import collections
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from jaxpar._errors import InputError, users_line

_MOST_REPEATS = 200


class RefusingLongLoops(torch.overrides.TorchFunctionMode):
    """Counts how often the same chain of calls, through the same modules, leads to an operation."""

    def __init__(self) -> None:
        super().__init__()
        self._repeats = collections.Counter[Any]()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():  # That is inside of `torch.while_loop`.
            frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
            modules = (id(frame.f_locals.get("self")) for frame in frames if frame.f_code.co_name == "forward")
            self._repeats[calls := (*modules, *((id(frame.f_code), frame.f_lasti) for frame in frames))] += 1
            if self._repeats[calls] > _MOST_REPEATS:
                raise InputError(
                    f"The module repeats {users_line()} more than {_MOST_REPEATS} times, and each would be compiled. "
                    "Write that loop with torch.while_loop, as docs/from-pytorch.md shows. If a gradient must pass "
                    "through it, use nn.LSTM, nn.GRU or an operation on the whole axis."
                )
        return function(*args, **(kwargs or {}))


def while_loop(
    goes_on: Callable[..., Any], body: Callable[..., Any], start: Sequence[Any], fixed: Sequence[Any]
) -> list[jax.Array]:
    arrays = [x for x in (*start, *fixed) if isinstance(x, jax.Array)]
    start, fixed = ([jax.lax.stop_gradient(x) if isinstance(x, jax.Array) else x for x in xs] for xs in (start, fixed))

    def step(carried: list[jax.Array]) -> list[jax.Array]:
        return [jnp.asarray(new, old.dtype) for new, old in zip(body(*carried, *fixed), carried, strict=True)]

    results = jax.lax.while_loop(lambda x: jnp.reshape(goes_on(*x, *fixed), ()), step, list(map(jnp.asarray, start)))
    return [_without_gradient(x, arrays) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in results]


@jax.custom_vjp
def _without_gradient(result: jax.Array, inputs: list[jax.Array]) -> jax.Array:
    return result


def _refuse_gradient(*_: Any) -> Any:
    raise InputError(
        "No gradient passes through the module's torch.while_loop. Detach its result, or write it as a loop of Python."
    )


_without_gradient.defvjp(lambda result, _: (result, None), _refuse_gradient)
