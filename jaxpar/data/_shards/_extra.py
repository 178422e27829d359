"""The packages of the `shards` extra."""

import importlib
from typing import Any

from jaxpar.data._native import SourceError


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SourceError(f"{purpose} needs the shards extra ({error}). Run: pip install 'jaxpar[shards]'") from None
