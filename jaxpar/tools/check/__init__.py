"""`jaxpar.check`: proof, before a long run, that a model and its loss give one result."""

from jaxpar.tools.check._check import check
from jaxpar.tools.check._loads import load
from jaxpar.tools.check._report import CheckReport
