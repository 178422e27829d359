"""`jaxpar.check`: proof, before a long run, that a model and its loss give one result."""

from jaxpar._check._check import check
from jaxpar._check._report import CheckReport

__all__ = ["CheckReport", "check"]
