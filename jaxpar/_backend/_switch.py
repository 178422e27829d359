"""The one switch for everything that jaxpar does to make a backend faster."""

import os

from jaxpar._errors import check_choice


def is_tuned() -> bool:
    """False under JAXPAR_TUNING=off, which leaves JAX, XLA and the process as they come. Only speed changes."""
    setting = os.environ.get("JAXPAR_TUNING") or "on"
    check_choice("JAXPAR_TUNING", setting, ("on", "off"))
    return setting == "on"
