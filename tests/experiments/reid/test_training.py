import csv
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

import jaxpar
from experiments.reid.experiment import Reid
from experiments.reid.generate import write_people
from experiments.reid.market import read_people
from experiments.reid.settings import ReidSettings
from experiments.shared.experiment import RunLength
from tests.experiments.shared.commands import refusal, run, snapshot
from tests.experiments.shared.resnets import TINY, flat_weights
from tests.experiments.shared.test_class_folders import touch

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
def test_devices_agree_with_each_identity_split_over_them_and_a_padded_last_batch(people):
    settings = ReidSettings(data=str(people), arch="resnet18", width=2, image_size=(32, 16), batch_size=12, epochs=1)
    experiment = Reid(settings)
    model = experiment.model(nnx.Rngs(0))

    def short_last_batch(seed, epoch):
        first, second = experiment.sampler(seed, epoch)[:2]
        return [first, second[:9]]

    def trained(devices, strategy):
        options = {"devices": devices, "strategy": strategy, "precision": "float64", "quiet": True}
        trainer = jaxpar.Trainer(
            model, experiment.optimizer(RunLength(2, 2)), experiment.loss, batch_size=12, **options
        )
        (history,) = trainer.fit(experiment.train_data(), epochs=1, sampler=short_last_batch)
        with jax.enable_x64():
            return flat_weights(trainer.model), [history[name] for name in ("identity", "triplet", "center")]

    # Four devices hold three rows each, and an identity has four images.
    (weights, terms), (split_weights, split_terms) = trained(1, "sharded"), trained(4, "pmap")

    assert min(terms) > 0 and np.abs(weights - flat_weights(model)).max() > 0.01
    np.testing.assert_allclose(split_terms, terms, atol=1e-7)
    np.testing.assert_allclose(split_weights, weights, atol=1e-7)


@pytest.mark.slow
def test_train_from_a_zip_then_eval_predict_and_warm_start(people, tmp_path, capsys):
    archive, out = shutil.make_archive(tmp_path / "Market", "zip", people.parent, people.name), tmp_path / "run"
    flags = ["--image-size", "32", "16", "--batch-size", "20", "--epochs", "2", "--devices", "1"]

    run(capsys, "reid", "--data", archive, "--out", out, *TINY, *flags, "--steps", 1)
    metrics = run(capsys, "reid", "--data", archive, "--out", out, *TINY, *flags)

    assert metrics == run(capsys, "reid", "--data", archive, *TINY, *flags)  # As if it had never stopped.
    assert (metrics["queries"], metrics["gallery"]) == (10, 53)
    before = snapshot(out)
    assert run(capsys, "reid", "eval", "--out", out, "--devices", 3) == pytest.approx(metrics)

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
