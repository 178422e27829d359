"""Optimizers by name, parameter groups and schedules. All of them are plain optax."""

from jaxpar.optim._description import learning_rates, parts_of, settings_of
from jaxpar.optim._optimizers import (
    cosine,
    evaluation_inputs,
    evaluation_weights,
    groups,
    one_cycle,
    optimizer,
    per_epoch,
    step_decay,
    warmup,
)

__all__ = ["cosine", "groups", "one_cycle", "optimizer", "per_epoch", "step_decay", "warmup"]
