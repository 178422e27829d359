"""Which stored array each array of a state gets: when a run resumes, and when a new one starts from it."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxpar._trees import named_leaves, shape_differences
from jaxpar.steps import TrainState

WEIGHTS, EMA, OPTIMIZER = "weights/", "ema/", "opt_state/"

Described = Mapping[str, Mapping[str, Any]]


def stored_arrays(state: TrainState) -> dict[str, jax.Array]:
    """The state by stored name. Weights share one prefix, so that a run reads the same whatever was trainable."""
    rest = dataclasses.replace(state, params={}, frozen={}, stats={})
    return {WEIGHTS + name: weight for name, weight in state.weights.items()} | named_leaves(rest)


def state_of(arrays: Mapping[str, jax.Array], like: TrainState) -> TrainState:
    rest = dataclasses.replace(like, params={}, frozen={}, stats={})
    rest = jax.tree.unflatten(jax.tree.structure(rest), [arrays[name] for name in named_leaves(rest)])
    params, frozen, stats = (
        {name: arrays[WEIGHTS + name] for name in part} for part in (like.params, like.frozen, like.stats)
    )
    return dataclasses.replace(rest, params=params, frozen=frozen, stats=stats)


def shapes_under(prefix: str, described: Described) -> dict[str, Any]:
    return {name.removeprefix(prefix): info["shape"] for name, info in described.items() if name.startswith(prefix)}


def without_retired(saved: Described, wanted: Collection[str], retired: Sequence[str]) -> dict[str, Any]:
    """Leaves out what a released version stored for leaves that don't learn any more."""
    endings = tuple(f"/{name}" for name in retired)
    return {name: info for name, info in saved.items() if name in wanted or not name.endswith(endings)}


class _Role(NamedTuple):
    """What an array of the optimizer is for, whatever its place in a chain.

    Attributes:
        field: Such as "mu" or "count", after the names of any phase and group.
        parameter: None for an array that belongs to none.
        number: Tells several of the same field and parameter apart.
    """

    field: str
    parameter: str | None
    number: int


def _split(name: str, parameters: Collection[str]) -> tuple[list[str], str | None]:
    parts = name.removeprefix(OPTIMIZER).split("/")
    for start in range(1, len(parts) + 1):
        if (parameter := "/".join(parts[start:])) in parameters and (parameter or parts[-1] != "count"):
            return parts[:start], parameter
    return parts, None


def _roles(described: Described) -> dict[_Role, str]:
    parameters, roles = shapes_under(WEIGHTS, described), {}
    seen: Counter[tuple[str, str | None]] = Counter()
    for name in (name for name in described if name.startswith(OPTIMIZER)):
        path, parameter = _split(name, parameters)
        kind = "/".join(part for part in path if not part.isdecimal() and part != "inner_state"), parameter
        roles[_Role(*kind, seen[kind])] = name
        seen[kind] += 1
    return roles


def _counts_of_moments(described: Described) -> set[str]:
    """The optimizer's arrays that lie beside moments, such as Adam's count. Any other count drives a schedule."""
    parameters = shapes_under(WEIGHTS, described)
    paths = {name: _split(name, parameters) for name in described if name.startswith(OPTIMIZER)}
    parents = {tuple(path[:-1]) for path, parameter in paths.values() if parameter is not None}
    return {name for name, (path, parameter) in paths.items() if parameter is None and tuple(path[:-1]) in parents}


def _optimizer_pairs(saved: Described, here: Described) -> dict[str, str]:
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


def optimizer_differences(saved: Described, here: Described) -> list[str]:
    """Of what is kept for each parameter. Schedules, clipping and the like may come and go."""
    pairs = _optimizer_pairs(saved, here)

    def unpaired(described: Described, paired: Iterable[str]) -> dict[str, Any]:
        names = {name for role, name in _roles(described).items() if role.parameter is not None}.difference(paired)
        return shapes_under(OPTIMIZER, {name: info for name, info in described.items() if name in names})

    return shape_differences(unpaired(saved, pairs.values()), unpaired(here, pairs))


def to_resume(saved: Described, here: Described) -> dict[str, str]:
    """The stored name for each array that has one."""
    same = {name: name for name in here if name in saved and not name.startswith(OPTIMIZER)}
    return same | _optimizer_pairs(saved, here)


def to_start(saved: Described, here: Described) -> dict[str, str]:
    """Weights, their average, and the optimizer's moments with their counts. Schedules begin again.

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


def is_constant(name: str, names: Collection[str]) -> bool:
    """Whether it is a number that `optax.inject_hyperparams` keeps in the state, and that no schedule writes."""
    holder, found, key = name.rpartition("/hyperparams/")
    return bool(found) and not any(other.startswith(f"{holder}/hyperparams_states/{key}/") for other in names)
