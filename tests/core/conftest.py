import logging

import pytest


@pytest.fixture
def said():
    """The warnings that jaxpar gives during a test."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("jaxpar")
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)
