"""What a run tells its user: progress, logs, `metrics.jsonl`, TensorBoard, `report.html` and callbacks."""

from jaxpar.report._callbacks import Callback, Callbacks, EarlyStopping, Logs
from jaxpar.report._logbook import Logbook, own_record
from jaxpar.report._mlflow import MLflow
from jaxpar.report._page import GENERATOR, page, read_runs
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
from jaxpar.report._records import find_metric, read_records, split_metrics, summary
from jaxpar.report._summary import Record, RunSummary
from jaxpar.report._wandb import WandB
