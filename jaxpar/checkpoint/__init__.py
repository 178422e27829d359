"""What jaxpar stores: run folders, their checkpoints, and prediction folders. Each carries a format version."""

from jaxpar.checkpoint._policy import Checkpoints
from jaxpar.checkpoint._predictions import Predictions, load_predictions
from jaxpar.checkpoint._run_folder import read_config
from jaxpar.checkpoint._weights import load_weights

__all__ = ["Checkpoints", "Predictions", "load_predictions", "load_weights", "read_config"]
