"""What jaxpar stores: run folders, their checkpoints, and prediction folders. Each carries a format version."""

from jaxpar.runs._catalog import Catalog, Checkpoints, Score, completed, is_higher_better, ranked
from jaxpar.runs._config import CONFIG, Config, changes_between, differ, flat, read_config, require_same_run, versions
from jaxpar.runs._history import History
from jaxpar.runs._loading import Snapshot, constants_of, find_weights, load_weights, starting
from jaxpar.runs._migration import FORMAT_VERSION
from jaxpar.runs._predictions import DONE, SKIPPED, TO_DO, Predictions, PredictionWriter, checksums, load_predictions
from jaxpar.runs._store import Store
