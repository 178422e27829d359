"""Pure train, eval and predict steps. `Trainer` builds them and exposes them as `train_step` and `eval_step`."""

from jaxpar.steps._context import Context
from jaxpar.steps._objective import Penalty
from jaxpar.steps._state import Ema, TrainState

__all__ = ["Context", "Ema", "Penalty", "TrainState"]
