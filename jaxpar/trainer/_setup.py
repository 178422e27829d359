"""Checks of a trainer's arguments, and what the run and the other hosts are told of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxpar import cluster
from jaxpar._errors import InputError, check_count
from jaxpar._trees import fingerprint, named_leaves
from jaxpar.cluster import agree
from jaxpar.data import Processes, Workers
from jaxpar.optim import parts_of
from jaxpar.report import Callbacks
from jaxpar.steps import Phase, TrainState
from jaxpar.storage import Location


def check_arguments(seed: int, workers: Workers) -> None:
    check_seed(seed)
    if not isinstance(workers, Processes):
        check_count("workers", workers, 0, optional=True)


def check_seed(seed: int) -> None:
    check_count("seed", seed, 0)
    if seed >= 2**32:
        raise InputError(f"seed must be below 2**32, not {seed}.")


def option(name: str, value: Any, kind: type) -> Any:
    if value is not None and not isinstance(value, kind):
        raise InputError(f"{name} must be a jaxpar.{kind.__name__}(...), not {value!r}.")
    return value


def contents_of(phases: Sequence[Phase]) -> dict[str, Any]:
    return {
        "optimizer": [f"{phase.name or ''} {part}".strip() for phase in phases for part in parts_of(phase.optimizer)],
        "trainable": fingerprint(repr([sorted(phase.learners.names) for phase in phases])),
    }


def agree_on_setup(
    settings: Mapping[str, Any], folder: Location | None, callbacks: Callbacks, state: TrainState, weights: Any
) -> None:
    if cluster.world_size() > 1:
        agree(
            {
                **{name.replace("_", " "): value for name, value in settings.items()},
                "run folder, which all hosts must share": folder and str(folder),
                "on_step callbacks": bool(callbacks.hooks["on_step"]),
                "optimizer's state": fingerprint({k: x.shape for k, x in named_leaves(state.opt_state).items()}),
                "starting weights (build the model from the same seed on every host)": fingerprint(weights),
            }
        )
