"""A module's graphs, one for each mode and form of arguments. Each is made and checked when it is first needed."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxpar._activity import doing
from jaxpar._errors import InputError, shorten
from jaxpar.parallel import current_rows
from jaxpar.pytorch._comparison import compare
from jaxpar.pytorch._graph import Flat, Graph
from jaxpar.pytorch._tensors import to_numpy, to_tensor
from jaxpar.steps import without_draws

_SAMPLE_ROWS = 5  # How many rows a graph is traced and compared with, if it takes any number.


class Traced:
    """All copies of a wrapped model share this.

    Attributes:
        names: For each name of a parameter or a buffer, the first name of the same tensor. Tied ones have several.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self._graphs = module, dict[Any, list[Graph]]()
        named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
        first = {id(tensor): name for name, tensor in reversed(named)}
        self.names = {name: first[id(tensor)] for name, tensor in named}
        # A module that is in eval mode as a whole, as `from_pretrained` leaves it, has frozen no part.
        self._in_eval = [part for part in module.modules() if module.training and not part.training]
        if lazy := [name for name, tensor in named if torch.nn.parameter.is_lazy(tensor)]:
            raise InputError(f"{shorten(lazy, 3)} have no shape yet. Call the module once before you wrap it.")
        if elsewhere := [name for name, tensor in named if tensor.device.type != "cpu"]:
            raise InputError(f"{shorten(elsewhere, 3)} aren't on the CPU. Wrap module.cpu(); jaxpar moves them itself.")
        parts = [(name or "The module", part) for name, part in module.named_modules()]
        if hooked := [name for name, x in parts + named if x._backward_hooks or getattr(x, "_backward_pre_hooks", 0)]:
            raise InputError(f"{shorten(hooked, 3)} has a backward hook, which wouldn't run. Do that in the optimizer.")

    def _own(self) -> dict[str, torch.Tensor]:
        return dict(self.module.named_parameters()) | dict(self.module.named_buffers())

    def tensors(self) -> dict[str, tuple[np.ndarray, bool | None]]:
        """Each tensor once, with whether it learns. For a buffer, that is None."""
        learns = {name: weight.requires_grad for name, weight in self.module.named_parameters()}
        return {name: (to_numpy(tensor), learns.get(name)) for name, tensor in self._own().items()}

    def state_dict(self, array_of: Callable[[str], np.ndarray]) -> dict[str, Any]:
        state, own = self.module.state_dict(), self._own()
        tensor_of = functools.cache(lambda name: to_tensor(array_of(name), own[name].dtype))
        # A module's hooks may rename its tensors, so they are known by their memory.
        names = {(tensor.data_ptr(), tensor.shape): name for name, tensor in own.items()}
        for key, tensor in state.items():
            if torch.is_tensor(tensor) and (
                name := self.names.get(key) or names.get((tensor.data_ptr(), tensor.shape))
            ):
                state[key] = tensor_of(name)
            elif torch.is_tensor(tensor) and not key.endswith("_extra_state"):
                raise InputError(f"The module's state_dict computes {key}, so jaxpar can't tell which tensor that is.")
        return state

    def graph_for(self, args: Any, kwargs: Any, *, training: bool) -> tuple[Graph, list[jax.Array]]:
        """The graph for a call with these arguments, and the arrays among them."""
        leaves, structure = jax.tree.flatten((args, kwargs))
        leaves = [to_numpy(leaf) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray | np.generic)]
        given = [leaves[at] for at in places]
        types = [self._type_for(array.dtype) for array in given]
        fixed = [None if at in places else leaf for at, leaf in enumerate(leaves)]
        forms = tuple((array.ndim, dtype) for array, dtype in zip(given, types, strict=True))
        graphs = self._graphs.setdefault((training, structure, repr(fixed), forms), [])

        def arguments(tensors: Sequence[Any]) -> Any:
            by_place = dict(zip(places, tensors, strict=True))
            return jax.tree.unflatten(structure, [by_place.get(at, leaf) for at, leaf in enumerate(fixed)])

        graph = next((graph for graph in graphs if graph.fits([array.shape for array in given])), None)
        if graph is None:
            with doing("tracing the PyTorch module", slow=True), self._in_mode(training):
                graphs.append(graph := self._new_graph(arguments, given, types))
        return graph, [jnp.asarray(array) for array in given]

    def _type_for(self, dtype: Any) -> torch.dtype:
        """JAX's int32 stands for PyTorch's usual int64, and any float for the type of the module's own."""
        if jnp.issubdtype(dtype, jnp.floating):
            return next((x.dtype for x in self.module.parameters() if x.is_floating_point()), torch.float32)
        return torch.int64 if dtype in (np.int32, np.uint32) else getattr(torch, np.dtype(dtype).name)

    def _new_graph(self, arguments: Callable[..., Any], given: list[Any], types: list[torch.dtype]) -> Graph:
        """A survey's number of rows is a large prime, so its trace shows which axes are the batch's."""
        notes: list[Any] = []
        flat, rows, shapes = Flat(self.module, arguments, notes), current_rows(), [array.shape for array in given]
        is_survey = rows is not None and rows.sites.is_survey

        def traced(shapes: list[Any], free: list[list[int]]) -> Graph:
            inputs = [torch.empty(shape, dtype=dtype) for shape, dtype in zip(shapes, types, strict=True)]
            return without_draws(lambda: Graph.of(flat, notes, inputs, free), self.module.forward)

        if rows is not None and is_survey and (count := len(rows.valid)) > 100:
            free = [[axis for axis, size in enumerate(shape) if size and size % count == 0] for shape in shapes]
            few = [tuple(n // count * _SAMPLE_ROWS if n % count == 0 else n for n in shape) for shape in shapes]
            if (graph := traced(few, free)).fits(shapes):
                compare(graph, flat, few, types, self.names)
                return graph
        graph = traced(shapes, [])
        if not is_survey or len(rows.valid) <= 100:  # type: ignore[union-attr]
            is_known = not any(isinstance(array, jax.core.Tracer) for array in given)
            compare(graph, flat, shapes, types, self.names, given if is_known else None)
        return graph

    @contextlib.contextmanager
    def _in_mode(self, training: bool) -> Iterator[None]:
        """Afterwards, the module's modes, its buffers and PyTorch's generator are as they were."""
        modes = [(part, part.training) for part in self.module.modules()]
        buffers = [(part, dict(part._buffers)) for part in self.module.modules()]
        try:
            self.module.train(training)
            for part in self._in_eval:
                part.training = False
            copies = {id(buffer): buffer.clone() for buffer in self.module.buffers()}
            for part, own in buffers:
                part._buffers.update({name: copies.get(id(buffer)) for name, buffer in own.items()})
            with torch.random.fork_rng(devices=[]):
                yield
        finally:
            for (part, mode), (_, own) in zip(modes, buffers, strict=True):
                part.training = mode
                part._buffers.update(own)
