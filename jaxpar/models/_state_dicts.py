"""Between NNX layers and PyTorch's state dicts. One table of names serves both directions."""

import fnmatch
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxpar._errors import InputError, shorten
from jaxpar._host import release_pages
from jaxpar.models._blocks import Projection
from jaxpar.models._config import matches

_log = logging.getLogger("jaxpar")

Tensors = Mapping[str, np.ndarray]

_NORM_NAMES = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "var"}
_COUNTER = "num_batches_tracked"


class _Entry(NamedTuple):
    """One tensor: the `attribute` of all `layers`, joined on the last axis, with the axes in this `order`."""

    name: str
    layers: Sequence[Any]
    attribute: str
    order: tuple[int, ...] | None = None

    @property
    def variables(self) -> list[Any]:
        return [getattr(_without_lora(layer), self.attribute) for layer in self.layers]

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, last = self.variables[0].shape
        joined = (*leading, last * len(self.layers))
        return tuple(joined[axis] for axis in self.order) if self.order else joined

    @property
    def dtype(self) -> np.dtype:
        is_merged = self.attribute == "kernel" and any(isinstance(x, nnx.LoRA | nnx.LoRALinear) for x in self.layers)
        return jnp.promote_types(self.variables[0].dtype, np.float32) if is_merged else self.variables[0].dtype

    def tensor(self, dtype: DTypeLike | None) -> np.ndarray:
        parts = [np.asarray(variable[...]) for variable in self.variables]
        if self.attribute == "kernel":
            parts = [with_lora(part, layer) for part, layer in zip(parts, self.layers, strict=True)]
        tensor = np.concatenate(parts, -1)
        release_pages(self.variables[0].get_value())
        return np.ascontiguousarray(tensor.transpose(self.order) if self.order else tensor, dtype or self.dtype)


def to_torch(layers: Any, dtype: DTypeLike | None = np.float32) -> dict[str, np.ndarray]:
    """A state dict with PyTorch's names and shapes, and LoRA merged into its layer.

    Args:
        layers: One of this package's models, or a dict from PyTorch's name of a layer, like "layer1.0.conv1", to
            the layer: a linear, convolution, embedding or norm layer, one of this package's models, or such a dict.
            A list of linear layers stands for GPT-2's `Conv1D`, which holds their outputs side by side.
        dtype: The type of the tensors. With None, each keeps its own.
    """
    tensors = {}
    for entry in _entries(layers, ""):
        tensors[entry.name] = entry.tensor(dtype)
        if entry.attribute == "var":
            tensors[entry.name.removesuffix("running_var") + _COUNTER] = np.zeros((), np.int64)
    return tensors


def one_by_one(layers: Any, dtype: DTypeLike | None) -> tuple[dict[str, Any], Iterator[tuple[str, np.ndarray]]]:
    """Like `to_torch`, as the `tensors` and `values` of `write_weights`, so that one tensor is in memory at a time."""
    entries = list(_entries(layers, ""))
    shapes = {entry.name: jax.ShapeDtypeStruct(entry.shape, dtype or entry.dtype) for entry in entries}
    return shapes, ((entry.name, entry.tensor(dtype)) for entry in entries)


def from_torch(layers: Any, tensors: Tensors, *, ignore: Sequence[str] = (), origin: object = "the state dict") -> None:
    """Loads a state dict in place, also into a model from `nnx.eval_shape`.

    A missing, misshapen, quantised or unexpected tensor is an `InputError`, and then nothing is loaded. A linear layer
    also takes a 1 x 1 convolution's weights.

    Args:
        layers: As for `to_torch`.
        ignore: Globs over the names of tensors that may go unused.
        origin: What a message calls the tensors, such as their file.
    """
    for variable, part in _parts_for(layers, tensors, ignore, origin):
        variable.set_value(jnp.asarray(np.array(part, variable.dtype, order="C")))


def _parts_for(
    layers: Any, tensors: Tensors, ignore: Sequence[str], origin: object
) -> Iterator[tuple[Any, np.ndarray]]:
    """Checks all tensors, and then yields each variable with a view of its part of them."""
    entries = {entry.name: entry for entry in _entries(layers, "")}

    def fits(entry: _Entry) -> bool:
        shape, rank = tuple(tensors[entry.name].shape), len(entry.shape)
        return shape[:rank] == entry.shape and set(shape[rank:]) <= {1}

    def may_go_unused(name: str) -> bool:
        return name.endswith(_COUNTER) or any(fnmatch.fnmatchcase(name, glob) for glob in ignore)

    faults = {
        "missing": [name for name in entries if name not in tensors],
        "unexpected": [name for name in tensors if name not in entries and not may_go_unused(name)],
        "quantised": [name for name in entries if name in tensors and not _is_plain_float(tensors[name])],
        "of another shape": [
            f"{name} is {list(tensors[name].shape)}, not {list(entry.shape)}"
            for name, entry in entries.items()
            if name in tensors and not fits(entry)
        ],
    }
    if any(faults.values()):
        listed = "; ".join(f"{len(names)} {fault} ({shorten(names, 3)})" for fault, names in faults.items() if names)
        raise InputError(f"The tensors of {origin} don't fit the model: {listed}.")
    for name, entry in entries.items():
        tensor = np.asarray(tensors[name]).reshape(entry.shape)
        tensor = tensor.transpose(np.argsort(entry.order)) if entry.order else tensor
        yield from zip(entry.variables, np.split(tensor, len(entry.layers), -1), strict=True)


def attach(layers: Any, tensors: Tensors, origin: object, harmless: str) -> None:
    """Like `from_torch`, but the tensors themselves become the weights, in their own type, and nothing is read."""
    for variable, part in _parts_for(layers, tensors, harmless.split(), origin):
        variable.set_value(part)


def fill(layers: Any, tensors: Tensors, origin: object, harmless: str, left_out: str) -> None:
    """Loads the tensors. An unused one is refused, unless a glob calls it `harmless`, or `left_out` with a warning."""
    from_torch(layers, tensors, ignore=f"{harmless} {left_out}".split(), origin=origin)
    used = {entry.name for entry in _entries(layers, "")}
    if unused := [name for name in tensors if name not in used and not matches(name, harmless)]:
        _log.warning("The model has no use for these tensors of %s, which are left out: %s.", origin, shorten(unused))


def bare_names(tensors: Tensors, prefix: str) -> dict[str, np.ndarray]:
    """Takes the base model's prefix off, and renames the `gamma` and `beta` of old norms."""
    names = (re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name)) for name in tensors)
    return {name.removeprefix(prefix): tensor for name, tensor in zip(names, tensors.values(), strict=True)}


def _is_plain_float(tensor: Any) -> bool:
    dtype = np.asarray(tensor).dtype
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1


def _entries(layer: Any, prefix: str) -> Iterator[_Entry]:
    if hasattr(layer, "torch_layers"):
        layer = layer.torch_layers()
    if isinstance(layer, dict):
        for name, inner in layer.items():
            yield from _entries(inner, f"{prefix}{name}." if name else prefix)
        return
    layers = layer if isinstance(layer, list) else [layer]
    plain = _without_lora(layers[0])
    if isinstance(plain, nnx.Linear | nnx.Conv):
        rank = len(plain.kernel.shape)
        order = (
            None if isinstance(layer, list) or isinstance(plain, Projection) else (rank - 1, rank - 2, *range(rank - 2))
        )
        yield _Entry(f"{prefix}weight", layers, "kernel", order)
        names = {"bias": "bias"}
    elif isinstance(plain, nnx.BatchNorm | nnx.LayerNorm | nnx.GroupNorm | nnx.RMSNorm):
        names = _NORM_NAMES
    elif hasattr(plain, "embedding"):
        names = {"weight": "embedding"}
    else:
        raise InputError(
            f"{prefix.removesuffix('.') or 'The model'} is a {type(plain).__name__}, whose names in PyTorch aren't "
            "known. Give a dict of its linear, convolution, embedding and norm layers."
        )
    for theirs, ours in names.items():
        if getattr(plain, ours, None) is not None:
            yield _Entry(prefix + theirs, layers, ours)


def _without_lora(layer: Any) -> Any:
    return layer.base_module if isinstance(layer, nnx.LoRA) else layer


def with_lora(kernel: np.ndarray, layer: Any) -> np.ndarray:
    """The sum is at least float32, since 16 bits would round most of an adapter's change off."""
    lora = layer.lora if isinstance(layer, nnx.LoRALinear) else layer
    if not isinstance(lora, nnx.LoRA):
        return kernel
    change = np.asarray(lora.lora_a[...], np.float32) @ np.asarray(lora.lora_b[...], np.float32)
    change = change.T if isinstance(_without_lora(layer), Projection) else change
    return kernel.astype(jnp.promote_types(kernel.dtype, np.float32)) + change * getattr(lora, "factor", 1)
