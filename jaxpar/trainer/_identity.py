"""How a program describes its model, optimizer and loss, so that a rerun can be told from another trial."""

import ast
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxpar import cluster
from jaxpar._trees import PyTree, fingerprint, named_leaves
from jaxpar.optim import parts_of
from jaxpar.runs import FORMAT_VERSION, Config, versions
from jaxpar.steps import Call, StepDescription, TrainState
from jaxpar.storage import Location, digest
from jaxpar.trainer._engine import Engine

_MOST_LAYER_SETTINGS = 2000


def describe(step: StepDescription, model: Any, settings: Mapping[str, Any], metadata: Any) -> Config:
    """All of `config.json` that is known before there is any data."""
    weights, phases = step.architecture.weights_of(model), step.phases
    floats = (each for each in _floats_in(model, "", set()) if each[0] not in weights)
    contents = {
        "optimizer": [f"{phase.name or ''} {part}".strip() for phase in phases for part in parts_of(phase.optimizer)],
        "trainable": fingerprint(repr([sorted(phase.learners.names) for phase in phases])),
        "layers": dict(itertools.islice(floats, _MOST_LAYER_SETTINGS)),
        "scalars": {name: float(value) for name, value in (step.options.scalars or {}).items()},
    }
    shapes = {name: list(np.shape(weight)) for name, weight in weights.items()}
    own = {"settings": dict(settings), "metadata": metadata, "contents": contents, "model": shapes}
    return {"format_version": FORMAT_VERSION, "versions": versions(), **own}


def _floats_in(node: Any, name: str, seen: set[int]) -> Iterator[tuple[str, float]]:
    """Finds the layers' settings, such as dropout rates. Unlike a trace, they can be compared under another JAX."""
    if type(node) is float:
        yield name, node
    elif id(node) not in seen:
        seen.add(id(node))
        is_layer = isinstance(node, nnx.Module) or (dataclasses.is_dataclass(node) and not isinstance(node, type))
        parts = getattr(node, "__dict__", {}) if is_layer else node if isinstance(node, Mapping) else {}
        for key, part in enumerate(node) if isinstance(node, list | tuple) else parts.items():
            if not str(key).startswith("_"):
                yield from _floats_in(part, f"{name}/{key}".removeprefix("/"), seen)


def example_of(batch: PyTree) -> str:
    """The fields of one example, with their types and shapes, as a Python literal."""
    return repr(jax.tree.map(lambda field: " ".join(map(str, (field.dtype, *field.shape[1:]))), batch))


def trace_losses(engine: Engine, has_eval_loss: bool, example: str) -> dict[str, Any]:
    """Digests what the losses compute, the model's layers included, for examples that `example_of` has described.

    The digests come from the abstract trace that each step makes anyway, which is the same on any devices and holds
    no names from the code. Other versions of the libraries trace otherwise, so "traced_by" says when two compare.
    """
    try:
        fields = ast.literal_eval(example)
    except (ValueError, SyntaxError):  # The examples are of a class of the user's own.
        return {}
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((0, *map(int, x.split()[1:])), x.split()[0]), fields)

    def digests(calls: Sequence[Call]) -> dict[str, str]:
        with engine.precision.scope():
            found = [engine.reviewer.fingerprint(call, engine.state, shapes) for call in calls]
        named = {f"{number} {label}": x for number, each in enumerate(found) for label, x in each.items()}
        # A metric may come or go, so each has a key of its own.
        metrics = {label: digest(x, 16) for label, x in named.items() if " The metric " in label}
        rest = sorted(item for item in named.items() if item[0] not in metrics)
        return {"terms": digest(repr(rest), 16) if all(found) else "", **metrics}

    tools = [x for name, x in versions().items() if name not in ("python", "orbax-checkpoint")]
    traced_by = digest(repr((tools, _own_source(), engine.placement.platform, engine.precision.name)), 16)
    eval_loss = digests(engine.steps.eval_calls) if has_eval_loss else {"terms": "those of the loss"}
    loss = digests(engine.steps.calls)
    return {"example": example, "traced_by": traced_by, "loss": loss, "eval_loss": eval_loss}


@functools.cache
def _own_source() -> str:
    """jaxpar's layers are part of the trace, and an install from its repository changes with no new version."""
    return digest(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py")))


def agree_on_setup(settings: Mapping[str, Any], folder: Location | None, state: TrainState, weights: Any) -> None:
    """Refuses a job whose hosts have made their trainers differently."""
    if cluster.world_size() > 1:
        cluster.agree(
            {
                **{name.replace("_", " "): value for name, value in settings.items()},
                "run folder, which all hosts must share": folder and str(folder),
                "optimizer's state": fingerprint({k: x.shape for k, x in named_leaves(state.opt_state).items()}),
                "starting weights (build the model from the same seed on every host)": fingerprint(weights),
            }
        )
