"""Fills a model with the tensors of a Hugging Face checkpoint."""

import re
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxpar
from experiments.shared.hub import model_config, read_tensors
from experiments.shared.transformer.blocks import Table

_OLD_NORM_NAMES = {"gamma": "weight", "beta": "bias"}


class Config:
    """A model's `config.json`."""

    def __init__(self, location: str, model_types: tuple[str, ...]) -> None:
        self.location = location
        self.values = model_config(location)
        if not self.values:
            raise jaxpar.InputError(f"{location} has no config.json. Give a model's whole folder, or its hub name.")
        self.model_type = self.values.get("model_type")
        if self.model_type not in model_types:
            raise jaxpar.InputError(
                f"The model_type of {location} is {self.model_type!r}, but {' or '.join(model_types)} is needed here."
            )

    def get(self, key: str, default: Any) -> Any:
        """The value of `key`, which must be of the same kind as `default`; null counts as absent."""
        value = self.values.get(key)
        if value is None:
            return default
        if not isinstance(value, int | float if isinstance(default, float) else type(default)):
            raise jaxpar.InputError(
                f"{key} is {value!r} in the config.json of {self.location}, but must be a value like {default!r}."
            )
        return value


class Tensors:
    """A model's tensors, named without the base model's prefix, and with `weight` and `bias` for every norm.

    The methods fill layers in place, also those of a model from `nnx.eval_shape`, which saves drawing random weights
    first. A tensor that is missing or misshapen is an `InputError`.
    """

    def __init__(self, location: str) -> None:
        self.location = location
        self._tensors = {_plain_name(name): tensor for name, tensor in read_tensors(location).items()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def rows(self, name: str) -> int:
        """The length of a tensor; 0 if there is none."""
        return len(self._tensors.get(name, ()))

    def get(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self._tensors:
            raise jaxpar.InputError(f"{self.location} lacks the tensor {name}, which its config.json calls for.")
        tensor = self._tensors[name]
        if tensor.shape != shape:
            raise jaxpar.InputError(
                f"The tensor {name} of {self.location} has shape {list(tensor.shape)}, but its config.json calls for "
                f"{list(shape)}."
            )
        return tensor

    def fill_table(self, table: Table, name: str) -> None:
        _assign(table.embedding, self.get(f"{name}.weight", table.embedding.shape))

    def fill_norm(self, norm: nnx.LayerNorm, name: str) -> None:
        _assign(norm.scale, self.get(f"{name}.weight", (norm.num_features,)))
        _assign(norm.bias, self.get(f"{name}.bias", (norm.num_features,)))

    def fill_dense(self, layer: nnx.Linear, name: str) -> None:
        """From a `torch.nn.Linear`, which stores `[outputs, inputs]`."""
        _assign(layer.kernel, self.get(f"{name}.weight", (layer.out_features, layer.in_features)).T)
        _assign(layer.bias, self.get(f"{name}.bias", (layer.out_features,)))

    def fill_conv1d(self, layers: list[nnx.Linear], name: str) -> None:
        """From GPT-2's `Conv1D`, which stores `[inputs, outputs]`, with the outputs of all `layers` side by side."""
        outputs = layers[0].out_features * len(layers)
        kernels = np.split(self.get(f"{name}.weight", (layers[0].in_features, outputs)), len(layers), axis=1)
        biases = np.split(self.get(f"{name}.bias", (outputs,)), len(layers))
        for layer, kernel, bias in zip(layers, kernels, biases, strict=True):
            _assign(layer.kernel, kernel)
            _assign(layer.bias, bias)


def _plain_name(name: str) -> str:
    layer, dot, last = re.sub(r"^(bert\.|distilbert\.|transformer\.(?!layer\.))", "", name).rpartition(".")
    return layer + dot + _OLD_NORM_NAMES.get(last, last)


def _assign(variable: Any, value: np.ndarray) -> None:
    variable.set_value(jnp.asarray(value))
