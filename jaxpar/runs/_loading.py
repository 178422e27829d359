"""From a checkpoint to a train state or a model: which stored array each of its arrays gets."""

import dataclasses
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxpar._activity import doing
from jaxpar._errors import InputError, shorten
from jaxpar._host import release_freed_memory
from jaxpar._trees import name_of, named_leaves, shape_differences
from jaxpar.cluster import on_first_rank
from jaxpar.optim import evaluation_inputs, evaluation_weights
from jaxpar.parallel import place, spread_over
from jaxpar.runs._arrays import Reader, describe
from jaxpar.runs._catalog import Catalog, score_of
from jaxpar.runs._config import read_config
from jaxpar.runs._migration import arrays_for, corrected_values
from jaxpar.steps import TrainState, architecture_of, is_builder, shapes_of
from jaxpar.storage import Location, PathLike, digest

_log = logging.getLogger("jaxpar")
WEIGHTS, EMA, OPTIMIZER = "weights/", "ema/", "opt_state/"

Model = TypeVar("Model")
Described = Mapping[str, Mapping[str, Any]]
"""The "shape" and "dtype" of each array, by its stored name."""


def stored_arrays(state: TrainState) -> dict[str, jax.Array]:
    """The state by stored name. Weights share one prefix, so that a run reads the same whatever was trainable."""
    rest = dataclasses.replace(state, params={}, frozen={}, stats={})
    return {WEIGHTS + name: weight for name, weight in state.weights.items()} | named_leaves(rest)


def shapes_under(prefix: str, described: Described) -> dict[str, Any]:
    return {name.removeprefix(prefix): info["shape"] for name, info in described.items() if name.startswith(prefix)}


def _split(name: str, parameters: Collection[str]) -> tuple[list[str], str | None]:
    """Splits the name of an optimizer's array into its path in the optimizer, and the parameter that it belongs to."""
    parts = name.removeprefix(OPTIMIZER).split("/")
    for start in range(1, len(parts) + 1):
        if (parameter := "/".join(parts[start:])) in parameters and (parameter or parts[-1] != "count"):
            return parts[:start], parameter
    return parts, None


def _roles(described: Described) -> dict[tuple[str, str | None, int], str]:
    """Keys the optimizer's arrays by what they are for, whatever their place in a chain.

    A key has the field, such as "mu" or "count", the parameter if there is one, and a number that tells equals apart.
    """
    parameters, roles = shapes_under(WEIGHTS, described), {}
    seen: Counter[tuple[str, str | None]] = Counter()
    for name in (name for name in described if name.startswith(OPTIMIZER)):
        path, parameter = _split(name, parameters)
        kind = "/".join(part for part in path if not part.isdecimal() and part != "inner_state"), parameter
        roles[*kind, seen[kind]] = name
        seen[kind] += 1
    return roles


def _counts_of_moments(described: Described) -> set[str]:
    """The optimizer's arrays that lie beside moments, such as Adam's count. Any other count drives a schedule."""
    parameters = shapes_under(WEIGHTS, described)
    paths = {name: _split(name, parameters) for name in described if name.startswith(OPTIMIZER)}
    parents = {tuple(path[:-1]) for path, parameter in paths.values() if parameter is not None}
    return {name for name, (path, parameter) in paths.items() if parameter is None and tuple(path[:-1]) in parents}


def _optimizer_pairs(saved: Described, here: Described) -> dict[str, str]:
    """For each array of the optimizer here, the stored one that has the same role and shape, if there is one."""
    if shapes_under(OPTIMIZER, saved) == shapes_under(OPTIMIZER, here):
        return {name: name for name in here if name.startswith(OPTIMIZER)}
    pairs: dict[str, str] = {}
    beside_saved, beside_here = _counts_of_moments(saved), _counts_of_moments(here)
    for is_beside in (True, False):
        old, new = (
            _roles({name: x for name, x in each.items() if name.startswith(WEIGHTS) or (name in beside) == is_beside})
            for each, beside in ((saved, beside_saved), (here, beside_here))
        )
        pairs |= {name: old[role] for role, name in new.items() if role in old}
    return {name: source for name, source in pairs.items() if here[name]["shape"] == saved[source]["shape"]}


def _optimizer_differences(saved: Described, here: Described) -> list[str]:
    """How two optimizers differ in what they keep for each parameter. Schedules and clipping may come and go."""
    pairs = _optimizer_pairs(saved, here)

    def unpaired(described: Described, paired: Iterable[str]) -> dict[str, Any]:
        names = {name for (_, parameter, _), name in _roles(described).items() if parameter is not None} - {*paired}
        return shapes_under(OPTIMIZER, {name: info for name, info in described.items() if name in names})

    return shape_differences(unpaired(saved, pairs.values()), unpaired(here, pairs))


def _to_start(saved: Described, here: Described) -> dict[str, str]:
    """What a new run takes: weights, their average, and the optimizer's moments with their counts, but no schedule.

    Moments that share a count are taken all or none: under an old count, Adam would take a new weight's zeros for a
    long history of tiny gradients, and move it several times too far.
    """
    fitting = (name for name in here if name in saved and saved[name]["shape"] == here[name]["shape"])
    pairs = {name: name for name in fitting if name.startswith((WEIGHTS, EMA))}
    parameters, found, counts = shapes_under(WEIGHTS, here), _optimizer_pairs(saved, here), _counts_of_moments(here)
    states: dict[tuple[str, ...], dict[str, bool]] = {}
    for name in (name for name in here if name.startswith(OPTIMIZER)):
        path, parameter = _split(name, parameters)
        if parameter is not None or name in counts:
            fits = name in found and (parameter is None or WEIGHTS + parameter in pairs)
            states.setdefault(tuple(path[:-1]), {})[name] = fits
    for state in states.values():
        if all(state.values()) or counts.isdisjoint(state):
            pairs |= {name: found[name] for name, fits in state.items() if fits}
    return pairs


class Loading:
    """Reads a state like `state` when it is called. It doesn't hold on to the arrays that it replaces.

    Args:
        sources: The stored name of each array that is read. Any other keeps its value, and an average that has no
            source starts at the weights.
        new: Values to take in place of both.
    """

    def __init__(self, reader: Reader, state: TrainState, sources: Mapping[str, str], new: Mapping[str, Any]) -> None:
        arrays = stored_arrays(state)
        self.reader, self._like = reader, state.shapes()
        self.sources = {name: source for name, source in sources.items() if name not in new}
        self._kept = {name: x for name, x in arrays.items() if name not in sources and not name.startswith(EMA)}
        self._kept |= {name: place(value, arrays[name].sharding, arrays[name].dtype) for name, value in new.items()}

    def __call__(self) -> TrainState:
        wanted = stored_arrays(self._like)
        release_freed_memory()
        with doing("reading a checkpoint", patient=True):
            arrays = self._kept | self.reader.placed({x: (source, wanted[x]) for x, source in self.sources.items()})
        release_freed_memory()
        arrays |= {name: arrays[WEIGHTS + name.removeprefix(EMA)].copy() for name in wanted if name not in arrays}
        state = jax.tree.map_with_path(lambda path, like: arrays.get(name_of(path), like), self._like)
        return state.with_weights({name: arrays[WEIGHTS + name] for name in state.weights})


def constants_of(state: TrainState) -> dict[str, Any]:
    """The numbers that `optax.inject_hyperparams` keeps in the state and that no schedule writes, as JSON."""
    arrays = {name: array for name, array in stored_arrays(state).items() if "/hyperparams" in name}

    def is_constant(name: str) -> bool:
        holder, found, key = name.rpartition("/hyperparams/")
        return bool(found) and not any(other.startswith(f"{holder}/hyperparams_states/{key}/") for other in arrays)

    return {name: np.asarray(x).tolist() for name, x in arrays.items() if is_constant(name) and x.is_fully_replicated}


def resuming(run: Location, reader: Reader, state: TrainState, constants: Mapping[str, Any]) -> Loading:
    """Refuses a checkpoint that doesn't fit `state`. The program's optimizer started with these `constants`."""
    manifest, here = reader.manifest, describe(stored_arrays(state))
    saved = arrays_for(manifest, state.weights, state.stats)
    for what, differences in (
        ("model", shape_differences(shapes_under(WEIGHTS, saved), shapes_under(WEIGHTS, here))),
        ("optimizer or trainable filter", _optimizer_differences(saved, here)),
    ):
        if differences:
            raise InputError(
                f"The run in {run} was made with another {what} ({shorten(differences, 3, '; ')}). "
                "Use another folder; with start_from= a new run starts from this one's weights."
            )
    sources = {name: name for name in here if name in saved and not name.startswith(OPTIMIZER)}
    sources |= _optimizer_pairs(saved, here)

    # A constant is the program's if that has changed it. Otherwise it is the state's, which a callback may have set.
    new: dict[str, Any] = corrected_values(manifest, reader.whole)
    for name, value in constants.items():
        source = sources.get(name, "")
        if manifest["hyperparameters"].get(source) != value:
            new[name] = value
            if source and (stored := reader.whole(source).tolist()) != value:
                old, now = (np.asarray(each, here[name]["dtype"]) for each in (stored, value))
                _log.warning("The optimizer's %s was %s, and is now %s.", name.rpartition("/")[2], old, now)
    # A schedule that is new goes on from the run's step.
    if counts := [x for x in here if x.startswith(OPTIMIZER) and x.endswith("/count") and x not in sources]:
        new |= dict.fromkeys(counts, manifest["step"] - int(reader.whole("skipped")))
    return Loading(reader, state, sources, new)


def starting(origin: PathLike, state: TrainState, say: Callable[[str], None]) -> Loading:
    """Starts a new run from `origin`, which is a run or the folder of one of its checkpoints. All hosts call it."""
    folder = str(Location.of(origin))
    run, which = found.groups() if (found := re.fullmatch(r"(.+)/checkpoints/(\d+)", folder)) else (folder, "latest")
    on_first_rank(lambda: bool(read_config(run)))
    catalog = Catalog(Location.of(run))
    with doing("checking a checkpoint", patient=True):
        manifest = catalog.choose(which, together=True)
    saved, here = manifest["arrays"], describe(stored_arrays(state))
    sources = _to_start(saved, here)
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
    if not differences and (own := _optimizer_differences(saved, here)):
        differences = [f"the optimizer's {difference}" for difference in own]
    if differences:
        _log.warning("start_from leaves these as they were built: %s.", shorten(differences, 10, "; "))
    return Loading(Reader(catalog, manifest), state, sources, {})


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
    _, _, described, arrays = find_weights(run, checkpoint, ema=ema, expected=shapes)
    # A float64 run comes back in float64, whatever the program's own setting.
    is_wide = any(info["dtype"] == "float64" for info in described.values())
    with jax.enable_x64(is_wide or jax.config.values["jax_enable_x64"]):
        return architecture.ordinary({name: spread_over(weight, devices) for name, weight in arrays})


def find_weights(
    run: PathLike, checkpoint: str | int | None, *, ema: bool | None, expected: Mapping[str, Any] | None = None
) -> tuple[int, bool, Described, Iterator[tuple[str, np.ndarray]]]:
    """Finds a checkpoint's weights, which must have the `expected` shapes if any are given.

    Returns the step, whether they are the average, their description, and an iterator that reads them one by one.
    """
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
    return manifest["step"], ema, described, ((name, weight(name)) for name in stored)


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
        self.step, self.read = reader.manifest["step"], reader.whole
        names = sorted(reader.manifest["arrays"], key=lambda name: (not name.startswith(WEIGHTS), name))
        arrays = zip(names, map(self.read, names), strict=True)
        self.digests = {name: digest([f"{x.dtype}{x.shape}", x.ravel().view(np.uint8)]) for name, x in arrays}
        self.digest = digest(repr(sorted(self.digests.items())), 32)
