"""Loading a run's weights, with no trainer."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxpar._errors import InputError, shorten
from jaxpar._trees import shape_differences
from jaxpar.optim import evaluation_inputs, evaluation_weights
from jaxpar.parallel import spread_over
from jaxpar.runs._catalog import Catalog
from jaxpar.runs._matching import EMA, OPTIMIZER, WEIGHTS, shapes_under, without_retired
from jaxpar.runs._reading import Reader
from jaxpar.runs._run_folder import read_config
from jaxpar.steps import architecture_of, is_builder, shapes_of
from jaxpar.storage import Location, PathLike

Model = TypeVar("Model")


def load_weights(model: Model, run: PathLike, checkpoint: str | int | None = None, *, ema: bool = False) -> Model:
    """Returns a copy of `model`, in eval mode, with a run's weights and batch statistics. `model` stays as it is.

    It writes nothing, and any one host may call it alone.

    Args:
        model: A model, or a function that makes one. With a function, large arrays are split over this host's devices.
        run: The `out` of a trainer.
        checkpoint: "best", "latest" or a step. By default the best if any was scored, else the latest.
        ema: Whether to load the moving average of the weights.
    """
    devices = jax.local_devices()[: None if is_builder(model) else 1]
    model = shapes_of(model)
    architecture = architecture_of(model)
    shapes = {name: np.shape(weight) for name, weight in architecture.weights_of(model).items()}
    stored = find_weights(run, checkpoint, ema=ema, expected=shapes, retired=architecture.retired)
    # A float64 run comes back in float64, whatever the program's own setting.
    is_wide = any(info["dtype"] == "float64" for info in stored.described.values())
    with jax.enable_x64(is_wide or jax.config.values["jax_enable_x64"]):
        return architecture.ordinary({name: spread_over(weight, devices) for name, weight in stored.arrays})


class StoredWeights(NamedTuple):
    """
    Attributes:
        described: Each one's "shape" and "dtype", by name.
        arrays: Reads them one at a time, in that order.
    """

    step: int
    described: dict[str, dict[str, Any]]
    arrays: Iterator[tuple[str, np.ndarray]]


def find_weights(
    run: PathLike,
    checkpoint: str | int | None,
    *,
    ema: bool,
    expected: Mapping[str, Any] | None = None,
    retired: Sequence[str] = (),
) -> StoredWeights:
    """A checkpoint's weights, which must have the `expected` shapes if any are given."""
    read_config(run)
    catalog = Catalog(Location.of(run))
    manifest = catalog.choose(checkpoint)
    saved = without_retired(manifest["arrays"], {WEIGHTS + name for name in expected or ()}, retired)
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
    read = Reader(catalog, manifest).whole

    def weight(name: str) -> np.ndarray:
        if name not in free:
            return read(stored[name])
        state = {key: read(key) for key in free[name]}
        return evaluation_weights({name: read(stored[name])}, state, {name: free[name]})[name]

    described = {name: saved[key] for name, key in stored.items()}
    return StoredWeights(manifest["step"], described, ((name, weight(name)) for name in stored))
