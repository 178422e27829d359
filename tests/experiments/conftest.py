import logging

import pytest

from jaxpar.cluster._logs import log_to_console

# The modules that warn of a model, a loss or a field.
_REVIEWERS = ("_direction", "_dropout", "_engine", "_forward", "_variance")


@pytest.fixture(autouse=True)
def nothing_is_found_wrong_with_an_experiment():
    found = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: found.append(record.getMessage()) if record.module in _REVIEWERS else None
    logger = logging.getLogger("jaxpar")
    log_to_console()  # It does nothing once the logger has another handler.
    logger.addHandler(handler)
    yield
    logger.removeHandler(handler)
    assert not found
