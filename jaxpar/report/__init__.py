"""What a run tells its user: progress, logs, `metrics.jsonl`, TensorBoard, `report.html` and callbacks."""

from jaxpar.report._callbacks import Callback, EarlyStopping

__all__ = ["Callback", "EarlyStopping"]
