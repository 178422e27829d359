"""`jaxpar.plan`: a train step, compiled for hardware that isn't here."""

from jaxpar.tools.plan._plan import plan
from jaxpar.tools.plan._report import Plan
