import csv
import shutil

import numpy as np
import pytest
from flax import nnx

import jaxpar
from experiments.reid.experiment import Reid
from experiments.reid.generate import write_people
from experiments.reid.market import read_people
from experiments.reid.settings import ReidSettings
from tests.experiments.shared.commands import refusal, run, snapshot
from tests.experiments.shared.resnets import TINY, flat_weights
from tests.experiments.shared.test_folders import touch

pytestmark = pytest.mark.usefixtures("shallow")


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    write_people(folder := tmp_path_factory.mktemp("people"), 5)
    return folder


def test_market_and_duke_names(tmp_path):
    names = ["-1_c3s2_012966_08.jpg", "0000_c6s1_000151_01.jpg", "0002_c1s1_000451_03.jpg.jpg", "7140_c8_f0046182.jpg"]
    touch(tmp_path / "top/Market-1501/bounding_box_test", *names, "Thumbs.db", "._0002_c1s1_000451_03.jpg")

    gallery = read_people(tmp_path, "gallery")

    assert [path.name for path in gallery.paths] == names[1:]
    assert (gallery.identities.tolist(), gallery.cameras.tolist()) == ([0, 2, 7140], [6, 1, 8])


@pytest.mark.parametrize(
    ("names", "flags", "message"),
    [
        ([], [], "no folder query"),
        (["query/holiday.jpg"], [], "holiday.jpg doesn't start with an identity"),
        (["query/-1_c1.jpg"], [], "only junk"),
        (["query/0003_c2.jpg"], [], "from another camera"),
        (["query/0003_c1.jpg"], [], "needs 16 different identities, but the data has 2"),
        (["query/0003_c1.jpg"], ["--batch-size", 10], "whole identities of 4 images"),
    ],
)
def test_unusable_data_is_explained(tmp_path, capsys, names, flags, message):
    train = "bounding_box_train/0001_c1.jpg", "bounding_box_train/0002_c1.jpg"
    touch(tmp_path / "data", *train, "bounding_box_test/0003_c2.jpg", *names)

    assert message in refusal(capsys, "reid", "--data", tmp_path / "data", "--out", tmp_path / "run", *TINY, *flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_train_from_a_zip_then_eval_predict_and_warm_start(people, tmp_path, capsys):
    archive, out = shutil.make_archive(tmp_path / "Market", "zip", people.parent, people.name), tmp_path / "run"
    flags = ["--image-size", "32", "16", "--batch-size", "20", "--epochs", "2", "--devices", "1"]

    metrics = run(capsys, "reid", "--data", archive, "--out", out, *TINY, *flags)

    assert (metrics["queries"], metrics["gallery"]) == (10, 53)
    before = snapshot(out)
    assert run(capsys, "reid", "eval", "--out", out, "--devices", 1) == pytest.approx(metrics)

    later = Reid(ReidSettings(data=archive, weights=str(out)))
    trained = jaxpar.load_weights(later.model(nnx.Rngs(1)), out)
    np.testing.assert_array_equal(flat_weights(later.initial_model(nnx.Rngs(1))), flat_weights(trained))

    new = shutil.copytree(people, tmp_path / "new", ignore=shutil.ignore_patterns("bounding_box_train"))
    copied = max((new / "bounding_box_test").iterdir())
    shutil.copy(copied, new / "query/who é.jpg")
    (new / "bounding_box_test/0006_c1s1_999999_00.jpg").touch()
    summary = run(capsys, "reid", "predict", "--out", out, "--data", new, "--devices", 1, "--skip-unreadable", 1)

    assert (summary["examples"], summary["gallery"], summary["skipped"]) == (11, 53, 1)
    with (tmp_path / "run-predictions/matches.csv").open(encoding="utf-8") as file:
        best = {row["query"]: row["gallery"] for row in csv.DictReader(file) if row["rank"] == "1"}
    assert best["who é.jpg"] == copied.name
    with np.load(tmp_path / "run-predictions/embeddings.npz") as stored:
        query = stored["query"][list(stored["query_files"]).index("who é.jpg")]
        assert stored["gallery"][list(stored["gallery_files"]).index(copied.name)] @ query == pytest.approx(1)
    assert sorted(path.stem for path in (tmp_path / "run-predictions/matches").iterdir()) == sorted(best)
    assert snapshot(out) == before
