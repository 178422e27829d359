"""Layers that give one result on any number of devices and never see padding.

Under a `Trainer`, the stock NNX and Linen layers behave like these with no edit.
"""

from jaxpar.nn._adopt import (
    Mode,
    adopt,
    adopt_equinox,
    adopt_linen,
    bind_for_step,
    is_module,
    is_state,
    pin_eval,
    without_state,
)
from jaxpar.nn._batch_norm import BatchNorm, NormWeights, normalise
from jaxpar.nn._dropout import Dropout
from jaxpar.nn._hooks import marking, parts_named, watching
from jaxpar.parallel import batch_rows, mask_rows

__all__ = ["BatchNorm", "Dropout", "batch_rows", "mask_rows", "pin_eval"]
