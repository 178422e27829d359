"""Metrics that merge exactly: a step returns sums, the host adds them in 64 bits, and they are divided once."""

from jaxpar.metrics._kinds import Mean, Metric, RealRows, Sum, Tally, confusion_matrix, divide, top_k
from jaxpar.metrics._totals import (
    Totals,
    add_into,
    by_step,
    check_faults,
    from_vectors,
    gradient_norms,
    of_phases,
    pack,
    readings,
    skipped_steps,
    to_vectors,
    unless_skipped,
    unpack,
    with_fault,
    with_reading,
)

__all__ = ["Mean", "Sum", "Totals", "confusion_matrix", "top_k"]
