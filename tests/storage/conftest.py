import uuid

import pytest

from tests.data.server import Server
from tests.storage import servers


@pytest.fixture(scope="session")
def s3_server():
    if not servers.WEED:
        pytest.skip("needs SeaweedFS: micromamba create -p .tools/seaweedfs -c conda-forge seaweedfs")
    with servers.seaweedfs() as endpoint:
        yield endpoint


@pytest.fixture
def relay(s3_server, monkeypatch):
    """Each test reaches the server through a relay of its own, so it has a client of its own too."""
    relay = servers.Relay(s3_server)
    relay.start()
    for name, value in servers.s3_environment(relay.endpoint).items():
        monkeypatch.setenv(name, value)
    yield relay
    relay.stop()


@pytest.fixture
def s3(relay):
    """An empty folder in the bucket."""
    return f"s3://{servers.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def stand_in(tmp_path_factory, monkeypatch):
    """A small server for both clouds, which needs no program installed."""
    (root := tmp_path_factory.mktemp("buckets") / servers.BUCKET).mkdir()
    with Server(root.parent) as server:
        for name, value in server.bucket_environment.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def gcs(stand_in):
    return f"gs://{servers.BUCKET}/{uuid.uuid4().hex}"
