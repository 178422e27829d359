"""Metrics that merge exactly: a step returns sums, the host adds them in 64 bits, and they are divided once."""

from jaxpar.metrics._classification import confusion_matrix, top_k
from jaxpar.metrics._kinds import Mean, Sum
from jaxpar.metrics._totals import Totals

__all__ = ["Mean", "Sum", "Totals", "confusion_matrix", "top_k"]
