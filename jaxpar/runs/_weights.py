"""Reads a run's weights with no trainer, to load, export or compare them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxpar._errors import InputError, shorten
from jaxpar._trees import shape_differences
from jaxpar.optim import evaluation_inputs, evaluation_weights
from jaxpar.parallel import spread_over
from jaxpar.runs._arrays import Reader
from jaxpar.runs._catalog import Catalog, score_of
from jaxpar.runs._config import read_config
from jaxpar.runs._loading import EMA, OPTIMIZER, WEIGHTS, shapes_under
from jaxpar.runs._migration import arrays_for
from jaxpar.steps import architecture_of, is_builder, shapes_of
from jaxpar.storage import Location, PathLike, digest

Model = TypeVar("Model")


def load_weights(model: Model, run: PathLike, checkpoint: str | int | None = None, *, ema: bool | None = None) -> Model:
    """Returns a copy of `model`, in eval mode, with a run's weights and batch statistics. `model` stays as it is.

    It writes nothing, and any one host may call it alone.

    Args:
        model: A model, or a function that makes one. With a function, large arrays are split over this host's devices.
        run: The `out` of a trainer.
        checkpoint: "best", "latest" or a step. By default the best if any was scored, else the latest.
        ema: Whether to load the moving average of the weights. By default the best checkpoint gives whichever its
            score is of, and "latest" or a step gives the weights themselves.
    """
    devices = jax.local_devices()[: None if is_builder(model) else 1]
    model = shapes_of(model)
    architecture = architecture_of(model)
    shapes = {name: np.shape(weight) for name, weight in architecture.weights_of(model).items()}
    stored = find_weights(run, checkpoint, ema=ema, expected=shapes)
    # A float64 run comes back in float64, whatever the program's own setting.
    is_wide = any(info["dtype"] == "float64" for info in stored.described.values())
    with jax.enable_x64(is_wide or jax.config.values["jax_enable_x64"]):
        return architecture.ordinary({name: spread_over(weight, devices) for name, weight in stored.arrays})


class StoredWeights(NamedTuple):
    """A checkpoint's weights, which are yet to be read.

    Attributes:
        averaged: Whether they are the moving average.
        described: Each one's "shape" and "dtype", by name.
        arrays: Reads them one at a time, in that order.
    """

    step: int
    averaged: bool
    described: dict[str, dict[str, Any]]
    arrays: Iterator[tuple[str, np.ndarray]]


def find_weights(
    run: PathLike, checkpoint: str | int | None, *, ema: bool | None, expected: Mapping[str, Any] | None = None
) -> StoredWeights:
    """A checkpoint's weights, which must have the `expected` shapes if any are given."""
    reader = _open(run, checkpoint)
    manifest, read = reader.manifest, reader.whole
    if ema is None:
        ema = checkpoint in (None, "best") and (score := score_of(manifest)) is not None and score.averaged
    saved = manifest["arrays"] if expected is None else arrays_for(manifest, expected, ())
    shapes = shapes_under(WEIGHTS, saved)
    if expected is not None and (differences := shape_differences(shapes, expected)):
        raise InputError(
            f"The run in {run} was made with another model: {shorten(differences, 3, '; ')}. "
            "Build the model with the run's settings."
        )
    if ema and not shapes_under(EMA, saved):
        raise InputError(f"The run in {run} kept no average of its weights. Load it without ema.")
    stored = {name: EMA + name if ema and EMA + name in saved else WEIGHTS + name for name in shapes}
    free = {} if ema else evaluation_inputs(shapes, (name for name in saved if name.startswith(OPTIMIZER)))
    # The widest types come first, so that each array of an export starts at a multiple of its own width.
    stored = dict(sorted(stored.items(), key=lambda item: -jnp.dtype(saved[item[1]]["dtype"]).itemsize))

    def weight(name: str) -> np.ndarray:
        if name not in free:
            return read(stored[name])
        state = {key: read(key) for key in free[name]}
        return evaluation_weights({name: read(stored[name])}, state, {name: free[name]})[name]

    described = {name: saved[key] for name, key in stored.items()}
    return StoredWeights(manifest["step"], ema, described, ((name, weight(name)) for name in stored))


def _open(run: PathLike, checkpoint: str | int | None) -> Reader:
    read_config(run)  # It refuses a folder that holds no run.
    catalog = Catalog(Location.of(run))
    return Reader(catalog, catalog.choose(checkpoint))


class Snapshot:
    """Digests of one checkpoint's arrays, which are read one at a time. They don't depend on how those were split.

    Attributes:
        digests: Each array's digest of its type, shape and bytes, by name. The weights come first.
        digest: The digest of all those.
    """

    def __init__(self, run: PathLike, checkpoint: str | int) -> None:
        reader = _open(run, checkpoint)
        self.step, self._read = reader.manifest["step"], reader.whole
        names = sorted(reader.manifest["arrays"], key=lambda name: (not name.startswith(WEIGHTS), name))
        arrays = zip(names, map(self._read, names), strict=True)
        self.digests = {name: digest([f"{x.dtype}{x.shape}", _bytes(x)]) for name, x in arrays}
        self.digest = digest(repr(sorted(self.digests.items())), 32)

    def differing(self, other: "Snapshot") -> list[str]:
        return [name for name in self.digests | other.digests if self.digests.get(name) != other.digests.get(name)]

    def difference(self, other: "Snapshot", name: str) -> str:
        if name not in self.digests.keys() & other.digests.keys():
            return f"only the {'first' if name in self.digests else 'second'} run has it"
        ours, theirs = self._read(name), other._read(name)
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return f"{ours.dtype}{list(ours.shape)} and {theirs.dtype}{list(theirs.shape)}"
        unequal = (_bytes(ours) != _bytes(theirs)).reshape(ours.size, -1).any(1)
        first, second = (x.ravel()[unequal].astype(complex) for x in (ours, theirs))
        return f"{unequal.sum():,} of {ours.size:,} values, by up to {np.abs(first - second).max():.3g}"


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
