"""What every back end must do alike: writes, fences, outages and credentials."""

import json
import time

import numpy as np
import pytest

import jaxpar
from jaxpar.storage import BucketError, Entry, Location, Log, _claim, _requests, _stores, claimed
from tests.runs.test_reruns import ONES, line, slope
from tests.storage import servers

PLACES = ["disk", "gcs", pytest.param("s3", marks=pytest.mark.external)]


@pytest.fixture(params=PLACES)
def folder(request, tmp_path):
    return Location.of(tmp_path / "disk" if request.param == "disk" else request.getfixturevalue(request.param))


def test_files_are_written_listed_read_and_deleted_alike(folder):
    assert not folder.exists() and folder.names() == folder.files() == []
    for name in ("a", "ab/c [1]", "ab/d/é+%20", "b/e"):
        (folder / name).write(name)
    with (folder / "large").replacing() as path:
        path.write_bytes(b"0123456789")
    (folder / "a").create(b"second")

    assert folder.names() == ["a", "ab", "b", "large"] and folder.names("a") == ["a", "ab"]
    assert [entry[:2] for entry in folder.entries(lambda name: name != "ab/d")][1:3] == [("ab/c [1]", 8), ("ab/d/", 0)]
    assert (folder / "a").read() == b"a" and (folder / "ab/d/é+%20").read().decode() == "ab/d/é+%20"
    content, entry = (folder / "large").read_range(2, 5)
    assert content == b"234" and entry[1:3] == folder.entries()[-1][1:3] == (folder / "large").entry()[1:3]
    for name in ("a", "b", "absent"):
        (folder / name).delete()
    assert folder.files() == ["ab/c [1]", "ab/d/é+%20", "large"] and not (folder / "b").exists()
    with pytest.raises(FileNotFoundError):
        (folder / "a").read()


def test_writing_stores_all_or_nothing_and_replaces_only_if_told_to(folder):
    with pytest.raises(KeyError), jaxpar.cluster.writing(str(folder)) as local:
        (local / "half").write_text("1")
        raise KeyError
    with jaxpar.cluster.writing(str(folder)) as local:
        (local / "sub").mkdir()
        for name in ("a", "sub/b"):
            (local / name).write_text("old")
    with pytest.raises(jaxpar.InputError, match="already holds a, sub"), jaxpar.cluster.writing(str(folder)):
        pytest.fail("The block ran.")
    with jaxpar.cluster.writing(str(folder), replace=True) as local:
        (local / "a").write_text("new")
    assert {name: (folder / name).read() for name in folder.files()} == {"a": b"new", "sub/b": b"old"}


@pytest.mark.parametrize("successor_has_written", [False, True])
def test_a_holder_that_freezes_just_after_it_has_confirmed_changes_nothing(folder, monkeypatch, successor_has_written):
    monkeypatch.setattr(_claim._Lock, "take", lambda lock: False)
    monkeypatch.setattr(_claim, "_RENEW_SECONDS", 1000)
    monkeypatch.setattr(_claim, "has_ended", lambda pid: True)  # Spares the wait for the lease to lapse.
    manifest, taken = folder / "checkpoints/8/checkpoint.json", []

    with claimed(folder) as confirm:
        (log := Log(folder, "metrics.jsonl", confirm)).append(b"1\n")
        log.flush()

        def confirm_and_freeze():
            confirm()
            with claimed(folder) as successors:
                taken.append(successor_has_written and manifest.write("new", successors))

        with pytest.raises(jaxpar.InputError, match="has taken over"):
            manifest.write("stale", confirm_and_freeze)
        log.append(b"2\n")
        if folder.is_remote:
            with pytest.raises(jaxpar.InputError, match="has taken over"):
                log.flush()
    assert taken and (folder / "metrics.jsonl").read() == b"1\n"
    assert [(folder / "checkpoints" / name).read() for name in (folder / "checkpoints").files()] == [
        b"new"
    ] * successor_has_written


def test_a_folder_that_is_moved_is_locked_anew_unless_another_run_was_quicker(tmp_path):
    folder = Location.of(tmp_path / "run")
    with claimed(folder) as confirm:
        folder.local.rename(tmp_path / "moved")
        confirm()
        with pytest.raises(jaxpar.InputError, match="Another run is writing"), claimed(folder):
            pass
        folder.delete()
        with claimed(folder), pytest.raises(jaxpar.InputError, match="has taken over"):
            confirm()


def test_an_upload_that_keeps_failing_ends_though_the_lease_is_renewed(gcs, stand_in, monkeypatch):
    monkeypatch.setattr(_stores, "_PATIENCE_SECONDS", 1)
    monkeypatch.setattr(_requests, "_FIRST_PAUSE_SECONDS", 0.1)
    monkeypatch.setattr(_claim, "_RENEW_SECONDS", 0.02)
    renewals, began = [], time.monotonic()

    def answer(method, path):
        renewals.append(method == "PUT" and ".lease" in path)
        return 503 if "/arrays/" in path and time.monotonic() < began + 20 else None

    stand_in.answer = answer
    with (
        claimed(Location.of(gcs)),
        pytest.raises(BucketError, match=r"hasn't answered for 1 s.*503"),
        Location.of(f"{gcs}/arrays").filling() as local,
    ):
        for number in range(100):
            (local / str(number)).write_text("1")
    assert sum(renewals) > 10 and time.monotonic() - began < 10


@pytest.mark.external
@pytest.mark.parametrize("kind", ["keys", "command"])
def test_an_aws_profile_serves_runs_and_shards(s3, relay, tmp_path, monkeypatch, kind):
    (Location.of(s3) / "data/a.jsonl").write('{"id": 1}\n')
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "ENDPOINT_URL", "ENDPOINT_URL_S3"):
        monkeypatch.delenv(f"AWS_{name}")
    printed = {"Version": 1, "AccessKeyId": servers.KEY, "SecretAccessKey": servers.SECRET}
    (tmp_path / "printed").write_text(json.dumps(printed | {"Expiration": "2099-01-01T00:00:00Z"}))
    keys = f"[lab]\naws_access_key_id = {servers.KEY}\naws_secret_access_key = {servers.SECRET}\n"
    command = f"credential_process = cat {tmp_path / 'printed'}\n"
    (tmp_path / "config").write_text(
        f"[profile lab]\nendpoint_url = {relay.endpoint}\n" + command * (kind == "command")
    )
    (tmp_path / "credentials").write_text(keys * (kind == "keys"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert Location.of(s3).store.endpoint == relay.endpoint

    assert list(jaxpar.data.shards(f"{s3}/data")) == [{"id": 1}]
    assert Location.of(f"{s3}/data").database()["a.jsonl"] == b'{"id": 1}\n'
    monkeypatch.setenv("AWS_PROFILE", "mistyped")
    with pytest.raises(jaxpar.InputError, match="no such profile"):
        Location.of(s3)


class Memory(_stores.Store):
    """The example of a new back end that the package's docstring names."""

    def __init__(self, scheme, name):
        super().__init__(scheme, name)
        self.files = {}

    def stat(self, key):
        return self.read(key)[1]

    def read(self, key, span=None):
        if (content := self.files.get(key)) is None:
            raise FileNotFoundError(key)
        return content[slice(*span or [None])], Entry(key, len(content), str(hash(content)))

    def entries(self, prefix):
        return [Entry(key, len(x), str(hash(x))) for key, x in self.files.copy().items() if key.startswith(prefix)]

    def write(self, key, content, only_if_new=False):
        if not (only_if_new and key in self.files):
            self.files[key] = content if isinstance(content, bytes) else content.read_bytes()

    def copy(self, key, target):
        self.files[target] = self.read(key)[0]

    def delete(self, key):
        self.files.pop(key, None)


def test_one_class_and_one_row_make_a_back_end_for_runs_predictions_and_shards(monkeypatch):
    monkeypatch.setitem(_stores.STORES, "mem", Memory)
    line(out="mem://x/run").fit(ONES, steps=1)
    trainer = line(out="mem://x/run")
    assert trainer.step == 1 and trainer.model["w"] == pytest.approx(-0.1)
    np.testing.assert_array_equal(trainer.predict(ONES, slope, out="mem://x/rows").arrays, trainer.predict(ONES, slope))
    Location.of("mem://x/data/a.jsonl").write('{"id": 1}\n')
    assert list(jaxpar.data.shards("mem://x/data")) == [{"id": 1}]
