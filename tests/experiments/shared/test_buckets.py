"""Predictions and exports in a bucket."""

import pytest

from jaxpar.storage import Location
from tests.experiments.semseg.datasets import write_set
from tests.experiments.shared.commands import refusal, run
from tests.storage.conftest import gcs, stand_in

__all__ = ["gcs", "stand_in"]

pytestmark = pytest.mark.slow


def stored(folder):
    return {name: (Location.of(folder) / name).read() for name in Location.of(folder).files()}


def test_predictions_and_exports_are_the_same_in_a_bucket_as_on_a_disk(gcs, tmp_path, capsys, monkeypatch):
    data, out = write_set(tmp_path / "set", {"train": 2, "val": 2}), ["--out", tmp_path / "run", "--devices", 1]
    monkeypatch.setattr("experiments.semseg.models.UNet.__call__", lambda self, x: self.head(x[..., :1] / 255))
    run(capsys, "semseg", "--data", data, *out, "--width", 1, "--image-size", 16, 16, "--steps", 1)

    for folder in (gcs, tmp_path / "disk"):
        summary = run(capsys, "semseg", "predict", *out, "--predictions", f"{folder}/p")
        assert summary["predictions"] == f"{folder}/p"
        for to in ("export", "files/a.safetensors"):
            run(capsys, "semseg", "export", *out, "--to", f"{folder}/{to}")
            assert to.partition("/")[0] in refusal(capsys, "semseg", "export", *out, "--to", f"{folder}/{to}")
        run(capsys, "semseg", "export", *out, "--to", f"{folder}/export", "--overwrite")

    assert stored(f"{gcs}/p") == stored(tmp_path / "disk/p")
    assert sorted(stored(gcs)) == sorted(stored(tmp_path / "disk")) and len(stored(gcs)) == 7
    weights = ["--weights", tmp_path / "a.safetensors", "--data", data, "--devices", 1]
    (tmp_path / "a.safetensors").write_bytes(stored(gcs)["files/a.safetensors"])
    assert run(capsys, "semseg", "eval", *weights) == run(capsys, "semseg", "eval", *out)
