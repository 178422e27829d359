"""What jaxpar stores: run folders, their checkpoints, and prediction folders. Each carries a format version."""

from jaxpar.runs._catalog import Catalog
from jaxpar.runs._changes import changes_of, differ, flat
from jaxpar.runs._claim import claimed_by_all
from jaxpar.runs._direction import is_higher_better
from jaxpar.runs._history import History
from jaxpar.runs._loading import constants_of, starting
from jaxpar.runs._policy import Checkpoints, Score, completed, ranked
from jaxpar.runs._predictions import DONE, SKIPPED, TO_DO, Predictions, PredictionWriter, checksums, load_predictions
from jaxpar.runs._run_folder import continued_config, read_config, versions, write_config
from jaxpar.runs._snapshot import Snapshot
from jaxpar.runs._store import Restore, Store
from jaxpar.runs._weights import find_weights, load_weights
