import base64
import io
import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import confusion_matrix

from jaxpar.__main__ import main
from jaxpar.report._page import Curve, chart, confusion
from jaxpar.report._records import split_metrics
from jaxpar.report._summary import Overview
from tests import toy
from tests.report.conftest import HOSTILE, NAMES
from tests.runs.test_reruns import ONES, line


def pictures(html):
    found = re.findall(r'<img [^>]*src="data:image/\w+;base64,(.*?)"', html)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(each)))) for each in found]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.rows, self.texts = [], set(), [], []
        self.links = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(dict(attributes))
        self.links += [value for name, value in attributes if name in ("src", "href")]
        if tag == "tr":
            self.rows.append([dict(attributes).get("class")])

    def handle_data(self, text):
        self.texts.append(text)
        if self.tags[-1:] == ["td"]:
            self.rows[-1].append(text)


def test_fit_writes_a_self_contained_page_in_which_text_stays_text(run):
    folder, _, history = run
    page, best = Page((folder / "report.html").read_text()), min(history, key=lambda record: record["val/loss"])

    assert not {"script", "link", "b"} & set(page.tags) and "onerror" not in page.attributes
    assert page.tags.count("img") == page.tags.count("pre") == 3 and all(x.startswith("data:") for x in page.links)
    assert {"bleu", f"said {HOSTILE}"} <= set(page.texts) and ["", "bleu", "0.21"] in page.rows
    assert {"<b>first", "loss", "accuracy", "val", "stepping"} <= set(page.texts) and page.tags.count("polyline") >= 4
    [marked] = [row for row in page.rows if row[0] == "marked"]
    assert marked[1] == str(best["step"]) and marked[2].startswith(f"val/loss {best['val/loss']:.4g}")
    validation_share = np.mean(toy.make_data(20, seed=1)["label"] == 1)
    assert ["", HOSTILE, f"{best[f'share/{HOSTILE}']:.4g}", f"{validation_share:.4g}"] in page.rows
    assert ["", f"metadata.{HOSTILE}", HOSTILE] in page.rows and ["", "batch_size", "16"] in page.rows


def test_report_compares_runs_and_marks_the_settings_that_differ(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = shutil.copytree(run[0], tmp_path / "second") / "config.json"
    config.write_text(config.read_text().replace('"workers": null', '"workers": 1'))
    with (tmp_path / "second/metrics.jsonl").open("a") as file:
        file.write(json.dumps({"kind": "epoch", "step": 22, "epoch": 4, "loss": None}) + '\n[]\n{"kind": "tra')

    assert main(["report", str(run[0]), "second"]) == 0
    page = Page((tmp_path / "comparison.html").read_text())
    assert {"<b>first val", "second val", "second train"} <= set(page.texts)
    assert ["marked", "workers", "none", "1"] in page.rows and ["", "seed", "0", "0"] in page.rows


def test_report_overwrites_only_its_own_pages(run, tmp_path, capsys):
    (notes := tmp_path / "notes.html").write_text("mine")
    assert [main(["report", str(run[0]), "--out", str(tmp_path / "page.html")]) for _ in range(2)] == [0, 0]
    assert main(["report", str(run[0]), "--out", str(notes)]) == 2 and notes.read_text() == "mine"
    assert main(["report", str(tmp_path)]) == 2 and "has no config.json" in capsys.readouterr().err


def test_a_confusion_matrix_is_drawn_with_its_classes_names(run):
    folder, trainer, history = run
    data = toy.make_data(20, seed=1)
    expected = confusion_matrix(data["label"], trainer.ema_model(data["x"]).argmax(-1), labels=range(3))
    assert [[history[-1][f"val/pairs/{true}/{other}"] for other in NAMES] for true in NAMES] == expected.tolist()

    assert min(history, key=lambda record: record["val/loss"]) is history[-1]
    texts = Page(re.search(r"<figcaption>val/pairs at.*?</svg>", (folder / "report.html").read_text())[0]).texts
    assert set(NAMES) <= set(texts) and [int(text) for text in texts if text.isdecimal()] == list(
        expected[expected > 0]
    )


def test_a_matrix_of_many_classes_stays_small_and_names_its_worst_pair():
    counts = np.random.default_rng(0).poisson(0.05, (1000, 1000)) + 40 * np.eye(1000)
    counts[7, 901] = 30
    svg = confusion("pairs", [f"class {number}" for number in range(1000)], counts)
    assert len(svg) < 300_000 and "class 7 taken for class 901 (30)" in svg


@pytest.mark.parametrize(
    ("keys", "scopes", "by_class"),
    [
        ("val/a/loss val/a/examples val/a/iou/car iou/car", ["val/a/"] * 2, ["val/a/iou", "iou"]),
        ("val/a/b/examples val/fn/bleu val/fn/ap/car", ["val/a/b/", "val/fn/"], ["val/fn/ap"]),
        ("val/mAP val/ap/car", ["val/"], ["val/ap"]),
        ("d/loss d/learning_rate/a/b recall/win recall/loss", ["d/", "d/"], ["recall"]),
    ],
)
def test_sets_functions_phases_and_groups_are_not_taken_for_classes(keys, scopes, by_class):
    single, classes = split_metrics(dict.fromkeys(keys.split(), 1))
    assert (list(single.values()), list(classes)) == (scopes, by_class)


def test_a_named_validation_function_shows_like_any_other_set(tmp_path, capsys):
    val = {"data": ONES, "mine": lambda trainer: {f"score{n}": n + trainer.step for n in range(9)}}
    line(out=tmp_path, quiet=False).fit(ONES, epochs=2, val=val)
    page = Page((tmp_path / "report.html").read_text())
    assert {"score8", "val/mine"} <= set(page.texts) and ["", "val/mine/score8", "12", "12"] in page.rows
    assert "val/mine/score8 12" in capsys.readouterr().err


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1), st.sampled_from([1, 500]))
def test_any_finite_curve_is_drawn_inside_a_small_chart(values, repeats):
    overview = Overview()
    for step, value in enumerate(values * repeats, start=1):
        overview.add({"kind": "train", "step": step, "loss": value}, {"loss": ""})
    svg = chart("loss", [Curve("train", [point[1:] for point in overview.series["train"]["loss"]["points"]], 0)])
    points = np.array([pair.split(",") for pair in re.search(r'points="(.*?)"', svg)[1].split()], float)
    assert len(svg) < 30_000 and (points >= 0).all() and (points <= [420, 220]).all()


def test_what_a_rerun_changed_is_shown(tmp_path, capsys):
    for steps, rate in ((2, 0.1), (4, 0.3)):
        line(optax.sgd(rate), out=tmp_path).fit(ONES, steps=steps)
    assert main(["inspect", str(tmp_path)]) == 0
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text()):
        assert re.search(r"From step 2: [^<\n]*0\.3", text)
