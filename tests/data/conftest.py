import pytest

import jaxpar
from tests.data.server import Server


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path) as running:
        yield running


@pytest.fixture(scope="session")
def processes():
    """One pair for all tests, since starting a worker takes a second."""
    pair = jaxpar.data.Processes(2)
    yield pair
    pair.close()
