"""Run folders with any name, and on file systems that lack something."""

import errno
import fcntl
import json
import logging
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxpar
from jaxpar.runs import Store
from jaxpar.storage import _claim
from jaxpar.storage._location import Location
from tests.runs.test_checkpoints import steps_in
from tests.runs.test_reruns import ONES, line, slope

NAMES = st.text(st.sampled_from("[]*?{}%#:\\'\"~ \n.$&é字-a1") | st.characters(codec="utf-8"), min_size=1, max_size=12)


@pytest.fixture
def unlogged():
    """pytest-xdist dies of a captured line that isn't UTF-8."""
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.slow
@pytest.mark.usefixtures("unlogged")
@settings(max_examples=8)
@given(NAMES.filter(lambda name: name not in (".", "..") and not {"/", "\0"} & set(name)))
@example("sweep[1]")
@example("run.__lock")
@example("a\\b")
@example("\udce9")
@example("a.orbax-checkpoint-tmp-1")
def test_a_run_saves_and_resumes_under_any_legal_name(name):
    with tempfile.TemporaryDirectory() as parent:
        run = Path(parent, name, name)
        line(out=run).fit(ONES, steps=1)
        resumed = line(out=run)
        assert resumed.step == 1
        resumed.fit(ONES, steps=2)
        assert jaxpar.load_weights({"w": 0.0}, run)["w"] == pytest.approx(-0.2)
        assert [path.name for path in Path(parent).iterdir()] == [name]


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("az://bucket/run", "is a az:// address"),
        ("https://example.org/run", "is a https:// address"),
        (Path("s3://bucket/run"), "has lost a slash"),
    ],
)
def test_other_addresses_are_refused_at_once(tmp_path, monkeypatch, out, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(jaxpar.InputError, match=message):
        line(out=out)
    with pytest.raises(jaxpar.InputError, match=message):
        line().predict(ONES, slope, out=out)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def no_flock(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    for name, seconds in (("_RENEW_SECONDS", 0.1), ("_LAPSE_SECONDS", 1.0), ("_LEAST_WATCH_SECONDS", 1.0)):
        monkeypatch.setattr(_claim, name, seconds)


def test_without_flock_a_live_run_keeps_its_folder_and_a_dead_one_does_not(tmp_path, no_flock):
    with _claim.claimed(Location.of(tmp_path)), pytest.raises(jaxpar.InputError, match="Another run is writing"):
        line(out=tmp_path).fit(ONES, steps=1)
    killed_elsewhere = {"owner": "x", "machine": "another", "pid": 1, "time": time.time()}
    (tmp_path / ".lease" / "2").write_text(json.dumps(killed_elsewhere))
    line(out=tmp_path).fit(ONES, steps=1)
    assert steps_in(tmp_path) == [1]


def test_a_run_that_was_taken_for_dead_makes_nothing_final(tmp_path, no_flock):
    class Frozen(jaxpar.Callback):
        def on_step(self, trainer, logs):
            if trainer.step == 3:
                trainer.save()
                (tmp_path / ".lease" / "2").write_text("{}")

    with pytest.raises(OSError, match="Another run has taken over"):
        line(out=tmp_path, callbacks=[Frozen()]).fit(ONES, epochs=3)
    assert [path.parent.name for path in sorted(tmp_path.glob("checkpoints/*/checkpoint.json"))] == ["2", "3"]


def test_a_save_whose_files_a_successor_has_deleted_ends(tmp_path, no_flock, monkeypatch):
    commit = Store._commit

    def after_a_freeze(store, save):
        shutil.rmtree(tmp_path / "checkpoints")
        (tmp_path / ".lease" / "2").write_text("{}")
        commit(store, save)

    monkeypatch.setattr(Store, "_commit", after_a_freeze)
    with pytest.raises(OSError, match="has taken over"):
        line(out=tmp_path).fit(ONES, steps=1)


def test_a_file_system_that_cannot_rename_folders_saves_and_rolls_back(tmp_path, monkeypatch):
    def only_files(rename):
        def checked(source, target, **options):
            if Path(source).is_dir():
                raise OSError(errno.EMFILE, "Too many open files")  # As gcsfuse says it.
            return rename(source, target, **options)

        return checked

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, only_files(getattr(os, name)))
    trainer = line(out=tmp_path)
    trainer.fit(ONES, epochs=2)
    trainer.restore(2)
    trainer.fit(ONES, steps=3)
    assert steps_in(tmp_path) == [2, 3]
    assert json.loads((tmp_path / "checkpoints/set-aside/4.1/checkpoint.json").read_text())["step"] == 4


def test_orbax_alone_reads_the_arrays(tmp_path):
    line(out=tmp_path).fit(ONES, steps=1)
    (folder,) = tmp_path.glob("checkpoints/1/arrays-*/state")
    np.testing.assert_allclose(ocp.PyTreeCheckpointer().restore(folder)["weights.w"], -0.1)
