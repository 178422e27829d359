"""What a run is, as `config.json` says it, and how this program's differs from the stored one."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxpar import cluster
from jaxpar._activity import doing
from jaxpar._errors import shorten
from jaxpar._trees import fingerprint, named_leaves
from jaxpar.optim import parts_of
from jaxpar.runs import changes_of, continued_config, differ
from jaxpar.steps import Phase, TrainState
from jaxpar.storage import Location

Fingerprints = Mapping[str, Callable[[], dict[str, str]]]
"""Of the "data" and the "validation". They are functions, since only rank 0 of a run with a folder needs them."""

_OTHER = {
    "data": "other training data of the same length",
    "validation": "other validation data, so the best checkpoint is now chosen among new scores alone",
}
_log = logging.getLogger("jaxpar")


@dataclass(frozen=True)
class Identity:
    """
    Attributes:
        model: The shape of each weight.
        retired: Weights that a released version stored and this one doesn't.
        contents: Descriptions of the "optimizer" and of what is "trainable".
    """

    settings: Mapping[str, Any]
    model: Mapping[str, Any]
    retired: Sequence[str]
    metadata: Any
    contents: Mapping[str, Any]

    def stored_in(self, run: Location, more_settings: Mapping[str, Any]) -> dict[str, Any] | None:
        """The config of the run that this continues, if any. Another run is refused."""
        return continued_config(run, {**self.settings, **more_settings}, self.model, self.retired)

    def config(self, run: Location, fit_settings: Mapping[str, Any], data: Fingerprints) -> dict[str, Any]:
        """What `config.json` is to say from now on. Warns of all that differs from what it says."""
        saved = self.stored_in(run, fit_settings)
        earlier = saved or {"settings": {}, "metadata": None}
        old = earlier.get("contents", {})
        with doing("comparing the data with the run's", slow=True):
            new = {name: compute() for name, compute in data.items()}
            # Data that draws its own random numbers differs even from itself.
            other = [name for name in new if differ(old.get(name), new[name]) and not differ(new[name], data[name]())]
        edition = old.get("validation_edition", 0) + ("validation" in other)
        config = {
            "settings": {**({} if fit_settings else earlier["settings"]), **self.settings, **fit_settings},
            "metadata": earlier["metadata"] if self.metadata is None else self.metadata,
            "contents": {**old, **self.contents, **new, "validation_edition": edition},
            "model": self.model,
        }
        if saved and (changes := [*(_OTHER[name] for name in other), *changes_of(saved, config)]):
            _log.warning(
                "The run in %s goes on with %s. To start a new run, use another folder.",
                *(run, shorten(changes, 10, "; ")),
            )
        return config


def contents_of(phases: Sequence[Phase]) -> dict[str, Any]:
    return {
        "optimizer": [f"{phase.name or ''} {part}".strip() for phase in phases for part in parts_of(phase.optimizer)],
        "trainable": fingerprint(repr([sorted(phase.learners.names) for phase in phases])),
    }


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
