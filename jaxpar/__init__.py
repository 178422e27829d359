"""Data-parallel training for JAX and Flax: one loss function, one result on any number of devices and hosts.

Names load on first use, so importing jaxpar is instant, changes no JAX setting and touches no device.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxpar._errors import InputError, NonFiniteError, import_extra

if TYPE_CHECKING:
    from jaxpar import cluster, data, lm, metrics, models, nn, optim, parallel, pytorch
    from jaxpar.cluster import init
    from jaxpar.exact import Exact
    from jaxpar.metrics import Mean
    from jaxpar.report import Callback, EarlyStopping, MLflow, WandB
    from jaxpar.runs import Checkpoints, load_predictions, load_weights, read_config
    from jaxpar.steps import Context, Ema, Penalty
    from jaxpar.tools.check import CheckReport, check
    from jaxpar.tools.plan import Plan, plan
    from jaxpar.trainer import Tolerance, Trainer

__version__ = "0.1.0"

__all__ = [
    "Callback",
    "CheckReport",
    "Checkpoints",
    "Context",
    "EarlyStopping",
    "Ema",
    "Exact",
    "InputError",
    "MLflow",
    "Mean",
    "NonFiniteError",
    "Penalty",
    "Plan",
    "Tolerance",
    "Trainer",
    "WandB",
    "check",
    "cluster",
    "data",
    "import_extra",
    "init",
    "lm",
    "load_predictions",
    "load_weights",
    "metrics",
    "models",
    "nn",
    "optim",
    "parallel",
    "plan",
    "pytorch",
    "read_config",
]

_PACKAGES = ("cluster", "data", "lm", "metrics", "models", "nn", "optim", "parallel", "pytorch")
_HOMES = {
    "tools.check": ("CheckReport", "check"),
    "tools.plan": ("Plan", "plan"),
    "runs": ("Checkpoints", "load_predictions", "load_weights", "read_config"),
    "cluster": ("init",),
    "metrics": ("Mean",),
    "exact": ("Exact",),
    "report": ("Callback", "EarlyStopping", "MLflow", "WandB"),
    "steps": ("Context", "Ema", "Penalty"),
    "trainer": ("Tolerance", "Trainer"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _PACKAGES:
            return importlib.import_module(f"jaxpar.{name}")
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"jaxpar.{home}"), name)
        raise AttributeError(f"module 'jaxpar' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
