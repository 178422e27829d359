"""From a checkpoint to a train state. All hosts call these together."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxpar._activity import doing
from jaxpar._errors import InputError, shorten
from jaxpar._host import release_freed_memory
from jaxpar._trees import shape_differences
from jaxpar.cluster import on_first_rank
from jaxpar.parallel import place
from jaxpar.runs import _matching
from jaxpar.runs._arrays import describe
from jaxpar.runs._catalog import Catalog
from jaxpar.runs._manifest import Manifest
from jaxpar.runs._matching import EMA, OPTIMIZER, WEIGHTS, shapes_under, stored_arrays
from jaxpar.runs._reading import Reader
from jaxpar.runs._run_folder import read_config
from jaxpar.steps import TrainState
from jaxpar.storage import Location, PathLike

_log = logging.getLogger("jaxpar")


@dataclass(frozen=True)
class Loading:
    """A state that is yet to be read. It doesn't hold on to the one that it replaces, so only one need exist.

    Attributes:
        sources: The stored name of each array that is read.
        kept: The arrays that aren't. An average that is in neither starts at the weights.
    """

    reader: Reader
    like: TrainState
    sources: dict[str, str]
    kept: dict[str, jax.Array]

    def __call__(self) -> TrainState:
        wanted = stored_arrays(self.like)
        release_freed_memory()
        with doing("reading a checkpoint", patient=True):
            arrays = self.kept | self.reader.placed({x: (source, wanted[x]) for x, source in self.sources.items()})
        release_freed_memory()
        arrays |= {name: arrays[WEIGHTS + name.removeprefix(EMA)].copy() for name in wanted if name not in arrays}
        return _matching.state_of(arrays, self.like)


def _loading(reader: Reader, state: TrainState, sources: dict[str, str], new: Mapping[str, Any]) -> Loading:
    arrays = stored_arrays(state)
    kept = {name: array for name, array in arrays.items() if name not in sources and not name.startswith(EMA)}
    kept |= {name: place(value, arrays[name].sharding, arrays[name].dtype) for name, value in new.items()}
    return Loading(reader, state.shapes(), {name: x for name, x in sources.items() if name not in new}, kept)


def constants_of(state: TrainState) -> dict[str, Any]:
    """The optimizer's constant hyperparameters, as JSON."""
    arrays = {name: array for name, array in stored_arrays(state).items() if "/hyperparams" in name}
    small = (name for name in arrays if _matching.is_constant(name, arrays) and arrays[name].is_fully_replicated)
    return {name: np.asarray(arrays[name]).tolist() for name in small}


def resuming(
    catalog: Catalog, manifest: Manifest, state: TrainState, retired: Sequence[str], constants: Mapping[str, Any]
) -> Loading:
    """`constants` are those that the program's optimizer started with."""
    here, reader = describe(stored_arrays(state)), Reader(catalog, manifest)
    saved = _matching.without_retired(manifest["arrays"], here, retired)
    for what, differences in (
        ("model", shape_differences(shapes_under(WEIGHTS, saved), shapes_under(WEIGHTS, here))),
        ("optimizer or trainable filter", _matching.optimizer_differences(saved, here)),
    ):
        if differences:
            raise InputError(
                f"The run in {catalog.run} was made with another {what}: {shorten(differences, 3, '; ')}. "
                "Use another folder; with start_from= a new run starts from this one's weights."
            )
    sources = _matching.to_resume(saved, here)

    # A constant is the program's if that has changed it. Otherwise it is the state's, which a callback may have set.
    new = {}
    for name, value in constants.items():
        source = sources.get(name, "")
        if manifest["hyperparameters"].get(source) != value:
            new[name] = value
            if source and (stored := reader.whole(source).tolist()) != value:
                old, now = (np.asarray(each, here[name]["dtype"]) for each in (stored, value))
                _log.warning("The optimizer's %s was %s, and is now %s.", name.rpartition("/")[2], old, now)
    # A schedule that is new goes on from the run's step.
    if counts := [name for name in here if name.startswith(OPTIMIZER) and name.endswith("/count")]:
        unknown = [name for name in counts if name not in sources]
        new |= dict.fromkeys(unknown, manifest["step"] - int(reader.whole("skipped")) if unknown else 0)
    return _loading(reader, state, sources, new)


def starting(origin: PathLike, state: TrainState, say: Callable[[str], None]) -> Loading:
    """`origin` is a run, for its latest checkpoint, or the folder of one of its checkpoints."""
    folder = str(Location.of(origin))
    run, which = found.groups() if (found := re.fullmatch(r"(.+)/checkpoints/(\d+)", folder)) else (folder, "latest")
    on_first_rank(lambda: bool(read_config(run)))
    catalog = Catalog(Location.of(run))
    with doing("checking a checkpoint", patient=True):
        manifest = catalog.choose(which, together=True)
    saved, here = manifest["arrays"], describe(stored_arrays(state))
    sources = _matching.to_start(saved, here)
    differences = shape_differences(shapes_under(WEIGHTS, saved), shapes_under(WEIGHTS, here))
    if not any(name.startswith(WEIGHTS) for name in sources):
        raise InputError(
            f"No weight of the run in {run} has the name and the shape of one here: {shorten(differences, 3, '; ')}. "
            "Give start_from a run of this model."
        )
    taken = [sum(name.startswith(prefix) for name in sources) for prefix in (WEIGHTS, EMA, OPTIMIZER)]
    say(
        f"Starting from step {manifest['step']} of {run}: {taken[0]} weights, {taken[1]} averages and {taken[2]} "
        "arrays of the optimizer."
    )
    if not differences and (own := _matching.optimizer_differences(saved, here)):
        differences = [f"the optimizer's {difference}" for difference in own]
    if differences:
        _log.warning("start_from leaves these as they were built: %s.", shorten(differences, 10, "; "))
    return _loading(Reader(catalog, manifest), state, sources, {})
