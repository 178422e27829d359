"""`jaxpar.plan` compiles a train step for hardware that isn't here."""

from jaxpar.tools.plan._plan import Plan, plan
