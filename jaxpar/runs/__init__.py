"""What jaxpar stores: run folders, their checkpoints, and prediction folders. Each carries a format version."""

from jaxpar.runs._catalog import Catalog
from jaxpar.runs._config import (
    CONFIG,
    Config,
    changes_between,
    differ,
    flat,
    read_config,
    refuse_another_run,
    versions,
    write_config,
)
from jaxpar.runs._history import History
from jaxpar.runs._loading import constants_of, starting
from jaxpar.runs._policy import Checkpoints, Score, completed, is_higher_better, ranked
from jaxpar.runs._predictions import DONE, SKIPPED, TO_DO, Predictions, PredictionWriter, checksums, load_predictions
from jaxpar.runs._store import Store
from jaxpar.runs._weights import Snapshot, find_weights, load_weights
