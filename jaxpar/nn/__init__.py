"""Layers that give one result on any number of devices and never see padding.

Under a `Trainer`, the stock NNX and Linen layers behave like these with no edit.
"""

from jaxpar.nn._adopt import Mode, adopt, pin_eval
from jaxpar.nn._batch_norm import BatchNorm
from jaxpar.nn._dropout import Dropout
from jaxpar.nn._equinox import adopt_equinox, is_module, is_state, without_state
from jaxpar.nn._linen import adopt_linen, bind_for_step
from jaxpar.nn._remat import marking, parts_named
from jaxpar.nn._taps import watching
from jaxpar.parallel import batch_rows, mask_rows

__all__ = ["BatchNorm", "Dropout", "batch_rows", "mask_rows", "pin_eval"]
