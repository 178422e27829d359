"""What jaxpar stores: run folders, their checkpoints, and prediction folders. Each carries a format version."""

from jaxpar.runs._policy import Checkpoints
from jaxpar.runs._predictions import Predictions, load_predictions
from jaxpar.runs._run_folder import read_config
from jaxpar.runs._weights import load_weights

from jaxpar.runs._catalog import Catalog
from jaxpar.runs._changes import changes_of
from jaxpar.runs._changes import differ
from jaxpar.runs._changes import flat
from jaxpar.runs._claim import claimed_by_all
from jaxpar.runs._direction import is_higher_better
from jaxpar.runs._history import History
from jaxpar.runs._loading import constants_of
from jaxpar.runs._loading import starting
from jaxpar.runs._policy import Checkpoints
from jaxpar.runs._policy import Score
from jaxpar.runs._policy import completed
from jaxpar.runs._policy import ranked
from jaxpar.runs._predictions import DONE
from jaxpar.runs._predictions import PredictionWriter
from jaxpar.runs._predictions import Predictions
from jaxpar.runs._predictions import SKIPPED
from jaxpar.runs._predictions import TO_DO
from jaxpar.runs._predictions import checksums
from jaxpar.runs._predictions import load_predictions
from jaxpar.runs._run_folder import continued_config
from jaxpar.runs._run_folder import read_config
from jaxpar.runs._run_folder import versions
from jaxpar.runs._run_folder import write_config
from jaxpar.runs._snapshot import Snapshot
from jaxpar.runs._store import Restore
from jaxpar.runs._store import Store
from jaxpar.runs._weights import find_weights
