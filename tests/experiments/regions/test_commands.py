"""A tiny model's three stages, then `eval` and `predict`, on scenes that include 0, 3, 5, 6 and 9 boxes."""

import csv
import json
import re
import shutil

import pytest

import jaxpar
from experiments.regions import generate
from experiments.regions.data.examples import Images
from experiments.shared.cli import main
from tests.experiments.regions.tiny import FLAGS
from tests.experiments.shared.commands import refusal, run, snapshot, strict_json

pytestmark = pytest.mark.slow

SCENES = 35


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    generate.write_scenes(folder, {"train": 33, "test": SCENES})
    return folder


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "run"
    length = ["--steps", 60, "--detector-steps", 12, "--classifier-steps", 4, "--save-every-epochs", 99]
    arguments = ["regions", "--data", data, "--out", out, "--devices", 4, "--log-every", 4, *length, *FLAGS]
    assert main(list(map(str, arguments))) == 0
    return out


@pytest.fixture(scope="module")
def usual(trained, tmp_path_factory):
    """The folder of the run's predictions on one device."""
    folder = tmp_path_factory.mktemp("usual")
    assert main(["regions", "predict", "--out", str(trained), "--predictions", str(folder), "--devices", "1"]) == 0
    return folder


def entries(folder):
    return [strict_json(line) for line in (folder / "reports.jsonl").read_text().splitlines()]


def predicted(capsys, trained, folder, *flags):
    run(capsys, "regions", "predict", "--out", trained, "--predictions", folder, *flags)
    return entries(folder)


def test_each_stage_adds_its_terms_and_they_fall(trained):
    lines = [json.loads(line) for line in (trained / "metrics.jsonl").read_text().splitlines()]
    by_step = {line["step"]: line for line in lines if line["kind"] == "train"}

    for term, first in (("region_class", 4), ("selection", 16), ("language", 20)):
        assert min(step for step, line in by_step.items() if line[term]) == first
    assert all(by_step[60][term] < by_step[first][term] for term, first in (("objectness", 4), ("language", 20)))
    assert not any(line["skipped"] for line in by_step.values())


def test_eval_leaves_nothing_behind_and_shuffled_features_leave_the_boxes(trained, capsys):
    before, command = snapshot(trained.parent), ["regions", "eval", "--out", trained, "--devices", 4]

    own, shuffled = run(capsys, *command), run(capsys, *command, "--shuffle-features")

    assert own["examples"] == SCENES and own["synthetic"] == 1 and own["iou"] > 0 and own["bleu1"] > 0
    assert shuffled["iou"] == pytest.approx(own["iou"], rel=1e-4)
    assert snapshot(trained.parent) == before


def test_an_export_of_a_run_from_scratch_gives_the_runs_reports(trained, usual, data, tmp_path, capsys):
    run(capsys, "regions", "export", "--out", trained, "--to", tmp_path / "a.safetensors")
    flags = ["--data", data, "--devices", 1, "--predictions", tmp_path / "exported"]

    run(capsys, "regions", "predict", "--weights", tmp_path / "a.safetensors", *flags)

    assert entries(tmp_path / "exported") == entries(usual)


def test_a_stopped_prediction_continues_on_other_devices_with_the_same_reports(
    trained, usual, tmp_path, capsys, monkeypatch
):
    whole = entries(usual)
    read, loaded = Images.__getitem__, []

    def failing(self, index):
        if index == 33:
            raise jaxpar.InputError("The disk went away.")
        return read(self, index)

    monkeypatch.setattr("jaxpar.data._fingerprints._SAMPLE", 1)  # Or comparing the data would read most of it.
    monkeypatch.setattr(Images, "__getitem__", failing)
    refusal(capsys, "regions", "predict", "--out", trained, "--predictions", tmp_path / "parts", "--devices", 1)
    monkeypatch.setattr(Images, "__getitem__", lambda self, index: loaded.append(index) or read(self, index))
    resumed = predicted(capsys, trained, tmp_path / "parts", "--devices", 4)

    assert 13 not in loaded and 33 in loaded
    assert [entry["image"] for entry in resumed] == [f"images/synthetic-test-{n:05d}.png" for n in range(SCENES)]
    assert [entry["report"] for entry in resumed] == [entry["report"] for entry in whole]
    assert any(entry["report"] for entry in whole)
    assert {path.stem for path in (tmp_path / "parts").iterdir()} == {"chexbert", "index", "pictures", "reports"}


def test_bare_images_keep_their_rows_and_the_page_escapes_text(trained, data, tmp_path, capsys, monkeypatch):
    photos = tmp_path / "photos"
    photos.mkdir()
    shutil.copy(data / "images/synthetic-test-00001.png", photos / "a <script>é.png")
    (photos / "b.png").write_bytes(b"")
    monkeypatch.setattr("experiments.regions.language.vocabulary.Vocabulary.decode", lambda *_: "<script>")

    good, bad = predicted(capsys, trained, tmp_path / "out", "--data", photos, "--skip-unreadable", 1, "--devices", 4)

    page = (tmp_path / "out/index.html").read_text()
    assert good["image"] == "a <script>é.png" and good["regions"] and bad["unreadable"] and bad["regions"] == []
    assert "<script" not in page and "a &lt;script&gt;é.png" in page and page.count("<rect") == len(good["regions"])
    assert "Not for clinical use" in page and "synthetic" in page
    assert [(tmp_path / "out" / name).is_file() for name in re.findall('<image href="(.*?)"', page)] == [True]


def chexbert_rows(file):
    with file.open(encoding="utf-8") as lines:
        return [row["Report Impression"] for row in csv.DictReader(lines)]


def test_picked_regions_get_the_sentences_that_selection_would_give_them(trained, usual, tmp_path, capsys):
    chexbert, usual = usual / "chexbert", entries(usual)
    name = next(region["name"] for entry in usual for region in entry["regions"] if region["selected"])
    asked = sorted({name, "A1", "B2", "C4"})

    picked = predicted(capsys, trained, tmp_path / "picked", "--devices", 1, "--regions", *asked)

    for before, after in zip(usual, picked, strict=True):
        said = {region["name"]: region["sentence"] for region in after["regions"] if region["selected"]}
        assert list(said) == [region["name"] for region in before["regions"] if region["name"] in asked]
        assert sorted([*said, *after.get("missed", [])]) == asked
        assert all(said[r["name"]] == r["sentence"] for r in before["regions"] if r["selected"] and r["name"] in asked)
    assert chexbert_rows(chexbert / "generated.csv") == [entry["report"] or " " for entry in usual]
    references = chexbert_rows(chexbert / "references.csv")
    assert len(references) == SCENES and " " in references and any(text.endswith(".") for text in references)


def test_drawn_boxes_are_described_under_any_name_and_in_any_number(trained, data, tmp_path, capsys):
    image, inside, outside = str(data / "images/synthetic-test-00001.png"), [10, 20, 40, 50], [100, 0, 120, 9]
    drawn = [{"mine": inside, "off": outside}, {}, {"A1": inside}]
    rows = [{"image": image, "regions": [{"name": name, "box": box} for name, box in row.items()]} for row in drawn]
    (tmp_path / "boxes.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--devices", 1, "--data", tmp_path / "boxes.jsonl", "--boxes-from-data"]

    two, none, one = predicted(capsys, trained, tmp_path / "a", *flags)
    [direct] = predicted(capsys, trained, tmp_path / "b", "--devices", 1, "--data", image, "--boxes", *outside, *inside)

    [region] = two["regions"]
    assert (region["name"], region["box"], region["selected"]) == ("mine", inside, True) and region["sentence"]
    assert one["regions"] == [region | {"name": "A1"}] and direct["regions"] == [region | {"name": "box 2"}]
    assert (two["missed"], direct["missed"], none["regions"]) == (["off"], ["box 1"], [])
    assert [file.name for file in (tmp_path / "a/chexbert").iterdir()] == ["generated.csv"]


def test_requests_that_cannot_be_met_are_refused(trained, data, tmp_path, capsys):
    predict = ["regions", "predict", "--out", trained, "--predictions", tmp_path]

    assert "no region 'A9'" in refusal(capsys, *predict, "--regions", "A9")
    assert "has none" in refusal(capsys, *predict, "--boxes-from-data", "--data", data / "images")
    assert "only for predict" in refusal(capsys, "regions", "eval", "--out", trained, "--regions", "A1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "experiments.regions.generate"),
        (["--data", "x", "--beams", 0], "--beams must be greater than 0"),
        (["--data", "x", "--decoder", 1, 10, 3], "3 heads"),
        (["--data", "x", "--boxes", 1, 2, 3, 4, 5], "not 5."),
        (["--data", "x", "--boxes", 9, 2, 3, 4], "X1 < X2"),
        (["--data", "x", "--boxes", 1, 2, 3, 4, "--regions", "a"], "Give one of them"),
        (["--data", "x", "--anchor-ratios", 1, 0], "--anchor-ratios"),
    ],
)
def test_bad_flags_are_refused(capsys, flags, message):
    assert message in refusal(capsys, "regions", *flags)


def test_bad_data_and_limits_are_refused(trained, tmp_path, capsys):
    assert "no table named train" in refusal(capsys, "regions", "--data", tmp_path)
    assert "at most 10" in refusal(capsys, "regions", "eval", "--out", trained, "--max-tokens", 11)
