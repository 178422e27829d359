"""Leaning on a library's private names, which any of its releases may change."""

import contextlib
import importlib.metadata
from collections.abc import Iterator

from jaxpar._errors import InputError


@contextlib.contextmanager
def private_names_of(package: str) -> Iterator[None]:
    """Explains a name or a signature that has changed. Put nothing inside but the use of those names."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise InputError(
            f"jaxpar can't work with {package} {importlib.metadata.version(package)}, which has changed inside "
            f"({error}). Install jaxpar again, so that pip chooses a version that it was tested with."
        ) from error
