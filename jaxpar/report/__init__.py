"""What a run tells its user: progress, logs, `metrics.jsonl`, TensorBoard, `report.html` and callbacks."""

from jaxpar.report._callbacks import Callback, EarlyStopping
from jaxpar.report._mlflow import MLflow
from jaxpar.report._wandb import WandB

__all__ = ["Callback", "EarlyStopping", "MLflow", "WandB"]
