"""Optional packages."""

import importlib
from typing import Any

import jaxpar


def require(module: str, *, extra: str, purpose: str) -> Any:
    """Imports `module`, or says which of jaxpar's extras brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise jaxpar.InputError(
            f"{purpose} needs the {extra} extra ({error}). Install jaxpar[{extra}]: in its source folder, "
            f"pip install '.[{extra}]'"
        ) from None
