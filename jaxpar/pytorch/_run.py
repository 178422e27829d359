"""Runs a graph as JAX operations."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.export.graph_signature import InputKind, OutputKind

from jaxpar._errors import InputError
from jaxpar.pytorch._graph import Graph, line_of, name_of
from jaxpar.pytorch._layers import LAYERS, TAKE_CHANNELS_LAST, Site
from jaxpar.pytorch._operations import ELEMENTWISE, OPERATIONS, TAKE_SELECTIONS
from jaxpar.pytorch._tensors import numpy_type, to_numpy
from jaxpar.pytorch._values import ChannelsLast, Selected, Untranslatable, channels_last

_OF_MEMORY = ("layout", "device", "pin_memory", "memory_format", "non_blocking", "generator", "implicit")
_SELECTION = "takes x[mask], whose size depends on the data. Keep all of x, and use torch.where or multiply by the mask"


def arguments_of(graph: Graph, tensors: Mapping[str, Any], arrays: Sequence[Any], constant: Callable[..., Any]) -> Any:
    """The values of the graph's placeholders, from the module's `tensors` by name and the `arrays` of the call."""
    rest, program = iter(arrays), graph.program

    def value(kind: InputKind, target: Any) -> Any:
        if kind is InputKind.USER_INPUT:
            return next(rest)
        name = target.removeprefix("module.")
        return tensors[name] if name in tensors else constant(program.constants[target])

    return [value(spec.kind, spec.target) for spec in program.graph_signature.input_specs]


def results_of(graph: Graph, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Sorts a graph's results into the module's outputs, and the buffers that it wrote."""
    pairs = list(zip(graph.program.graph_signature.output_specs, values, strict=True))
    for spec in (spec for spec, _ in pairs if spec.kind is OutputKind.PARAMETER_MUTATION):
        raise InputError(
            f"The module's forward writes to its parameter {str(spec.target).removeprefix('module.')}, which would be "
            "lost after each step. Make that a buffer, or write it in the trainer's after_step."
        )
    written = {
        str(spec.target).removeprefix("module."): x for spec, x in pairs if spec.kind is OutputKind.BUFFER_MUTATION
    }
    return [value for spec, value in pairs if spec.kind is OutputKind.USER_OUTPUT], written


@dataclass(frozen=True)
class Run:
    """How one call runs.

    Attributes:
        dtype: The type of products and convolutions, as under autocast. None leaves each that of its inputs.
        convolution: Stands for `jax.lax.conv_general_dilated`.
        stream: Gives a key for each random operation. A loop has none.
        within: Runs an operation as a part of the submodules with these names, from the outermost.
        wrap: Makes a model of the backward pass of an `autograd.Function`, once its gradient is taken.
        draws: For a comparison with PyTorch, its random draws by their nodes' names. Dropout is then off.
    """

    dtype: Any = None
    convolution: Callable[..., Any] = jax.lax.conv_general_dilated
    stream: Any = None
    within: Callable[[list[str], Callable[[], Any]], Any] = lambda _, operation: operation()
    wrap: Callable[[Any], Any] | None = None
    draws: Mapping[str, Any] | None = None

    def __call__(self, graph: Graph, tensors: Mapping[str, Any], arrays: Sequence[Any]) -> tuple[list[Any], Any]:
        given = map(jnp.asarray, arguments_of(graph, tensors, arrays, to_numpy))
        return results_of(graph, self._outputs(graph.program.graph_module, *given))

    def _outputs(self, module: Any, *arguments: Any) -> Any:
        *nodes, last = module.graph.nodes
        values = dict(zip((node for node in nodes if node.op == "placeholder"), arguments, strict=True))
        for node in (node for node in nodes if node.op == "get_attr"):  # The test or the body of a loop.
            values[node] = functools.partial(replace(self, stream=None)._outputs, getattr(module, node.target))
        for node in (node for node in nodes if node.op == "call_function"):
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            paths = [path.removeprefix("module.") for path, _ in node.meta.get("nn_module_stack", {}).values()]
            try:
                values[node] = self.within(paths[2:], functools.partial(self._result, node, list(args), dict(kwargs)))
            except Untranslatable as error:
                raise InputError(f"The module's {name_of(node) or 'code'} at {line_of(node)} {error}.") from None
        for node in (node for node in last.all_input_nodes if isinstance(values[node], Selected)):
            raise InputError(f"The module's code at {line_of(node)} {_SELECTION}.")
        return _plain(torch.fx.node.map_arg(last.args[0], values.__getitem__))

    def _result(self, node: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if (name := name_of(node)) is None:
            if (result := node.target(*args, **kwargs)) is None and node.target is operator.getitem:
                raise Untranslatable("reads a result that jaxpar doesn't compute, such as the indices of a max pool")
            return result
        if self.draws and node.name in self.draws:
            return jnp.asarray(self.draws[node.name])
        kwargs = {key: value for key, value in kwargs.items() if key not in _OF_MEMORY}
        like = node.meta.get("val")
        wanted = self._type_for(like.dtype) if torch.is_tensor(like) else None
        is_cast = kwargs.pop("dtype", None) is not None
        if name in ELEMENTWISE:
            return _elementwise(lambda *x: _typed(ELEMENTWISE[name](*x, **kwargs), wanted, is_cast), args)
        if name not in TAKE_SELECTIONS and any(isinstance(x, Selected) for x in jax.tree.leaves(args)):
            raise Untranslatable(_SELECTION)
        kept = int(name in TAKE_CHANNELS_LAST)
        args, kwargs = [*args[:kept], *_plain(args[kept:])], _plain(kwargs)
        if is_cast and args and isinstance(args[0], jax.Array) and not name.endswith("_like"):
            args[0] = args[0].astype(wanted)
        if name in OPERATIONS:
            return _typed(OPERATIONS[name](*args, **kwargs), wanted, is_cast)
        shapes = (getattr(getattr(x, "meta", {}).get("val"), "shape", ()) for x in (node, node.args[0]))
        free = ([isinstance(size, torch.SymInt) for size in shape] for shape in shapes)
        site = Site(self.dtype, self.convolution, self.stream, self.wrap, self.draws is None, *free)
        return _typed(LAYERS[name](site, *args, **kwargs), wanted, is_cast)

    def _type_for(self, dtype: torch.dtype) -> Any:
        is_widened = dtype == torch.float32 and self.dtype == jnp.float64
        return jax.dtypes.canonicalize_dtype(jnp.float64 if is_widened else numpy_type(dtype))


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return {k: _plain(x) for k, x in value.items()} if isinstance(value, dict) else [_plain(x) for x in value]
    return value.plain if isinstance(value, ChannelsLast) else value


def _typed(x: Any, wanted: Any, is_cast: bool) -> Any:
    """Gives a result PyTorch's type, but leaves a float the width that the trainer's precision has given it."""
    if wanted is None or not isinstance(x, jax.Array):
        return x
    stays = not is_cast and jnp.issubdtype(x.dtype, jnp.floating) and jnp.issubdtype(wanted, jnp.floating)
    return x if stays else x.astype(wanted)


def _elementwise(fn: Callable[..., Any], args: list[Any]) -> Any:
    if selections := [x for x in args if isinstance(x, Selected)]:
        first = selections[0]
        others = (x for x in _plain(args) if not isinstance(x, Selected))
        if any(x.mask is not first.mask or x.array.ndim != first.array.ndim for x in selections) or any(
            jnp.ndim(x) > first.array.ndim - first.mask.ndim for x in others if isinstance(x, jax.Array)
        ):
            raise Untranslatable(_SELECTION)
        # Ones stand in for what wasn't selected, which might give a NaN that would reach the gradient.
        return Selected(fn(*(x.or_else(1) if isinstance(x, Selected) else x for x in _plain(args))), first.mask)
    ranks = {x.array.ndim for x in args if isinstance(x, ChannelsLast)}
    if len(ranks) != 1 or any(x.ndim > min(ranks) for x in args if isinstance(x, jax.Array)):
        return fn(*_plain(args))
    return ChannelsLast(
        fn(*(channels_last(x, min(ranks)) if isinstance(x, jax.Array | ChannelsLast) else x for x in args))
    )
