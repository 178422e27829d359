"""What a run tells its user: progress, logs, `metrics.jsonl`, TensorBoard, `report.html`, trackers and callbacks."""

from jaxpar.report._callbacks import Callback, Callbacks, EarlyStopping, Logs
from jaxpar.report._clients import MLflow, WandB
from jaxpar.report._logbook import Logbook
from jaxpar.report._page import GENERATOR, page
from jaxpar.report._progress import (
    CALLBACKS,
    COMPILING,
    SAVING,
    STEPPING,
    VALIDATING,
    WAITING,
    Profile,
    ProgressReport,
    Stopwatch,
    describe_time,
)
from jaxpar.report._records import Loggable, cell_text, find_metric, own_record, read_records, summary
from jaxpar.report._summary import RunSummary, Sweep, read_runs
