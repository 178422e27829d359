"""`jaxpar.check` tests, before a long run, that a model and its loss give one result."""

from jaxpar.tools.check._check import check
from jaxpar.tools.check._compare import CheckReport
