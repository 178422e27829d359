"""A job beyond loopback never runs without a secret. Hosts are only named here; nothing connects to them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxpar
from jaxpar.cluster._wire import token_for

TORCHRUN = {"RANK": "0", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "first"}


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".jaxpar" / "token"


def test_ranks_that_start_together_get_one_private_secret(file):
    with ThreadPoolExecutor(8) as ranks:
        [token] = set(ranks.map(lambda _: token_for("node01", {}), range(8)))
    assert len(token) == 32 and file.stat().st_mode & 0o777 == 0o600 and list(file.parent.iterdir()) == [file]
    assert token_for("node01", TORCHRUN) == token + b"first"
    file.unlink()
    assert token_for("node01", {}) != token


def test_a_given_secret_and_a_job_on_loopback_need_no_file(file):
    assert token_for("node01", TORCHRUN | {"JAXPAR_TOKEN": "ours"}) == b"ours"
    assert token_for("127.0.0.1", TORCHRUN) == b"first" and not file.parent.exists()


@pytest.mark.parametrize("spoil", [lambda file: file.chmod(0o644), lambda file: file.write_text("")])
def test_a_file_that_is_no_secret_is_refused(file, spoil):
    token_for("node01", {})
    spoil(file)
    with pytest.raises(jaxpar.InputError, match="Set JAXPAR_TOKEN"):
        token_for("node01", {})
