"""What a run tells its user: progress, logs, `metrics.jsonl`, TensorBoard, `report.html` and callbacks."""

from jaxpar.report._callbacks import Callback, Callbacks, EarlyStopping, Hooks, Logs
from jaxpar.report._mlflow import MLflow
from jaxpar.report._page import GENERATOR, page, read_runs
from jaxpar.report._profile import Profile
from jaxpar.report._progress import ProgressReport
from jaxpar.report._records import MetricsFile, find_metric, split_metrics, summary
from jaxpar.report._summary import Record, RunSummary, write_time
from jaxpar.report._tensorboard import EventFile
from jaxpar.report._time import CALLBACKS, COMPILING, SAVING, STEPPING, VALIDATING, WAITING, Stopwatch, describe_time
from jaxpar.report._wandb import WandB
