"""What `--weights` names: a jaxpar run, an export of one, or a checkpoint from elsewhere."""

import contextlib
import json
import logging
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import safetensors
from flax import nnx

import jaxpar

log = logging.getLogger("jaxpar.experiments")

Model = TypeVar("Model", bound=nnx.Module)


class Weights:
    """Reads them only when they are needed, so a finished run doesn't miss the weights that it started from."""

    def __init__(self, location: str) -> None:
        local = Path(location).expanduser()  # An address or a hub name must stay as it is.
        self.location = str(local.absolute()) if "://" not in location and local.exists() else location

    def __str__(self) -> str:
        return self.location

    @property
    def is_run(self) -> bool:
        return self._run_config is not None

    @property
    def has_our_names(self) -> bool:
        """Whether its arrays are named like `head/kernel`, and not as in some original."""
        return self.is_run or (self._header.get("producer") == "jaxpar" and "layout" not in self._header)

    @cached_property
    def description(self) -> dict[str, Any]:
        """The "experiment", "settings" and "facts" of the run behind it; empty if there is none or they aren't kept."""
        stored = (self._run_config or {}).get("metadata")
        with contextlib.suppress(KeyError, ValueError):
            stored = json.loads(self._header["metadata"])
        return stored if isinstance(stored, dict) and {"experiment", "settings", "facts"} <= set(stored) else {}

    @property
    def experiment(self) -> str | None:
        return self.description.get("experiment")

    @property
    def facts(self) -> dict[str, Any]:
        return self.description.get("facts", {})

    @property
    def origin(self) -> str | None:
        """The pretrained model that it is, or that its run goes back to."""
        if self.description:
            return self.facts.get("pretrained", self.description["settings"].get("weights"))
        return None if self.has_our_names else self.location

    @cached_property
    def tensors(self) -> dict[str, np.ndarray]:
        if self._run_config is None:
            return jaxpar.models.read_weights(self.location)
        shapes = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in self._run_config["model"].items()}
        with jax.ensure_compile_time_eval():  # The trainer may be tracing the function that builds the model.
            return jax.device_get(jaxpar.load_weights(shapes, self.location))

    @cached_property
    def model(self) -> Any:
        return jaxpar.models.load(self.location)

    def fill(self, model: Model, wanted: Callable[[str], bool] = lambda name: True) -> Model:
        """Loads arrays that have our names, in place. Each `wanted` one must be on both sides, with one shape."""
        ours = {name: variable for name, variable in _by_name(model).items() if wanted(name)}
        theirs = {name: array for name, array in self.tensors.items() if wanted(name)}
        for name in ours | theirs:
            here, there = (list(side[name].shape) if name in side else "absent" for side in (ours, theirs))
            if here != there:
                maker = f" of the {self.experiment} experiment" * bool(self.experiment)
                raise jaxpar.InputError(
                    f"--weights {self} holds another model{maker}: {name} is {there} there, and {here} here. Give the "
                    "model flags that it was trained with, or other weights."
                )
        for name, variable in ours.items():
            variable.set_value(theirs[name])
        log.info("Loaded %d arrays from %s.", len(ours), self)
        return model

    @cached_property
    def _run_config(self) -> dict[str, Any] | None:
        with contextlib.suppress(*(() if "://" in self.location else (jaxpar.InputError, OSError))):
            return jaxpar.read_config(self.location)
        return None

    @cached_property
    def _header(self) -> dict[str, str]:
        path = Path(self.location)
        try:
            with safetensors.safe_open(path / "model.safetensors" if path.is_dir() else path, "numpy") as file:
                return file.metadata() or {}
        except (OSError, safetensors.SafetensorError):  # Reading its tensors says what is wrong, if anything is.
            return {}


def named_arrays(model: nnx.Module) -> dict[str, np.ndarray]:
    """The model's weights and statistics under jaxpar's names, such as `head/kernel`."""
    return {name: np.asarray(variable[...], order="C") for name, variable in _by_name(model).items()}


def shapes_by_name(model: nnx.Module) -> dict[str, tuple[int, ...]]:
    return {name: variable.shape for name, variable in _by_name(model).items()}


def _by_name(model: nnx.Module) -> dict[str, nnx.Variable]:
    """The model's own variables, so that setting one changes the model."""
    state = nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat))
    return {"/".join(map(str, path)): variable for path, variable in nnx.to_flat_state(state)}
