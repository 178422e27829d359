"""The scales of Linen's FP8 layers, which hand back their new values in place of their gradients."""

import jax.numpy as jnp

from jaxpar.parallel import Axis
from jaxpar.steps._model import Weights

_COLLECTION = "_overwrite_with_gradient/"


def scales_among(stats: Weights) -> Weights:
    return {name: stat for name, stat in stats.items() if name.startswith(_COLLECTION)}


def updated(scales: Weights, gradients: Weights, axis: Axis) -> Weights:
    """They track the largest values in the whole batch. A layer that didn't run gives zeros, and keeps its own."""
    return {name: jnp.where(new.any(), new, scales[name]) for name, new in axis.max(gradients).items()}
