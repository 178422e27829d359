"""`jaxpar.plan`: a train step, compiled for hardware that isn't here."""

from jaxpar._plan._plan import plan
from jaxpar._plan._report import Plan

__all__ = ["Plan", "plan"]
