import uuid

import pytest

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


@pytest.fixture(scope="session")
def gcs_server():
    pytest.importorskip("gcp_storage_emulator")
    with servers.gcs_emulator() as endpoint:
        yield endpoint


@pytest.fixture
def gcs(gcs_server, monkeypatch):
    for name in ("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"):
        monkeypatch.setenv(name, gcs_server)
    monkeypatch.setenv("GOOGLE_AUTH_TOKEN_FOR_TESTING", "emulator")
    monkeypatch.setenv("GCE_METADATA_ROOT", gcs_server.removeprefix("http://"))
    return f"gs://{servers.BUCKET}/{uuid.uuid4().hex}"
