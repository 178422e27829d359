"""The loop over the pure steps."""

from jaxpar.trainer._engine import Engine
from jaxpar.trainer._passes import Pass
from jaxpar.trainer._room import Room, first_state, first_steps, limit_of
from jaxpar.trainer._tolerance import Tolerance
from jaxpar.trainer._trainer import Trainer, engine_of
