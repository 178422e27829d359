import pytest

from tests.cluster import program


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The `train` scenario on one device of this process, never stopped."""
    return program.train(tmp_path_factory.mktemp("undisturbed"), devices=1)
