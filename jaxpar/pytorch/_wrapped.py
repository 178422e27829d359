"""A PyTorch module as an NNX model, which has the module's tensors as its variables, under the same names."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax import nnx

from jaxpar._errors import InputError, import_extra

if TYPE_CHECKING:
    from jaxpar.pytorch._traced import Traced


class Part(nnx.Module):
    """Stands for one submodule, so that `trainable` and `remat` can name it."""

    def run_operation(self, operation: Callable[[], Any]) -> Any:
        """Each of the submodule's operations passes through here, where `remat` can mark it."""
        return operation()


class Wrapped(Part):
    """What `wrap` returns. A trainer sets its three public attributes, as it does those of Flax's layers."""

    def __init__(self, traced: "Traced") -> None:
        self._traced, self._stream = nnx.static(traced), nnx.RngStream(0, tag="default")
        self.deterministic, self.dtype = not traced.module.training, None
        self.conv_general_dilated = jax.lax.conv_general_dilated
        for name, (array, learns) in traced.tensors().items():
            *path, last = name.split(".")
            part: Any = self
            for step in path:
                if step not in vars(part):
                    setattr(part, step, Part())
                part = vars(part)[step]
            setattr(part, last, nnx.BatchStat(array) if learns is None else nnx.Param(array, requires_grad=learns))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from jaxpar.pytorch._run import Run

        graph, arrays = self._traced.graph_for(args, kwargs, training=not self.deterministic)
        variables = {name: _at(self, own) for name, own in self._traced.names.items()}

        def within(paths: list[str], operation: Callable[[], Any]) -> Any:
            for part in filter(None, (_at(self, path) for path in reversed(paths))):
                operation = functools.partial(part.run_operation, operation)
            return operation()

        run = Run(self.dtype, self.conv_general_dilated, self._stream, within, wrap)
        outputs, written = run(graph, {name: variable.get_value() for name, variable in variables.items()}, arrays)
        for name, value in written.items():
            variables[name].set_value(jax.lax.stop_gradient(value).astype(variables[name].dtype))
        return graph.result_of(outputs)


def _at(model: Any, name: str) -> Any:
    """The part or the variable of this name in PyTorch. A submodule that has no tensors has no part."""
    return functools.reduce(lambda part, step: part and vars(part).get(step), name.split("."), model)


def wrap(module: Any) -> Wrapped:
    """A model that `Trainer` takes like any other, with a copy of this `torch.nn.Module`'s weights and buffers.

    Call it with JAX arrays in the module's own layout, and with the module's own arguments. It returns what the module
    returns, with JAX arrays for tensors. Each new shape is traced and compared with PyTorch, so leave the module as it
    is, apart from its weights.
    """
    torch = import_extra("torch", "pytorch", "jaxpar.pytorch")
    from jaxpar.pytorch._traced import Traced

    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise InputError(f"wrap takes a torch.nn.Module that isn't scripted, not a {type(module).__name__}.")
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        raise InputError(f"jaxpar takes the place of {type(module).__name__}. Wrap its .module instead.")
    return Wrapped(Traced(module))


def state_dict(model: Wrapped) -> dict[str, Any]:
    """The present weights and buffers of a wrapped model or of `trainer.model`, for the module's `load_state_dict`."""
    if not isinstance(model, Wrapped):
        raise InputError(f"state_dict takes what wrap gave, or trainer.model, not a {type(model).__name__}.")
    return model._traced.state_dict(lambda name: np.asarray(_at(model, name).get_value()))
