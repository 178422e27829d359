"""What a run tells its user: progress, logs, `metrics.jsonl` and callbacks."""

from jaxpar.report._callbacks import Callback, EarlyStopping

__all__ = ["Callback", "EarlyStopping"]
