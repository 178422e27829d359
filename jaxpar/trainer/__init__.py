"""The loop over the pure steps."""

from jaxpar.trainer._tolerance import Tolerance
from jaxpar.trainer._trainer import Trainer
