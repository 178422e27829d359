"""Pure train, eval and predict steps. `Trainer` builds them and exposes them as `train_step` and `eval_step`."""

from jaxpar.steps._build import built, called, is_builder, shapes_of
from jaxpar.steps._compiled import Outputs, Steps
from jaxpar.steps._context import OVERFLOW, Context, Penalty, terms_and_metrics
from jaxpar.steps._description import (
    Call,
    Phase,
    StepDescription,
    TrainState,
    initial_state,
    shown_scalars,
    state_shapes,
    stored_scalar,
)
from jaxpar.steps._diagnosis import Diagnosis, Finding
from jaxpar.steps._forward import Forward
from jaxpar.steps._model import Weights, architecture_of
from jaxpar.steps._options import Ema, StepOptions, takes_step_options
from jaxpar.steps._review import Reviewer
from jaxpar.steps._survey import without_draws
from jaxpar.steps._update import gradients_of
