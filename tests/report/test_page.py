import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxpar.__main__ import main
from jaxpar.report._chart import Curve, chart
from jaxpar.report._overview import Overview
from jaxpar.report._records import split_metrics
from tests import toy
from tests.report.conftest import HOSTILE, train


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.rows, self.texts = [], set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(dict(attributes))
        if tag == "tr":
            self.rows.append([dict(attributes).get("class")])

    def handle_data(self, text):
        self.texts.append(text)
        if self.tags[-1:] == ["td"]:
            self.rows[-1].append(text)


def test_fit_writes_a_self_contained_page_in_which_text_stays_text(run):
    folder, _, history = run
    page, best = Page((folder / "report.html").read_text()), min(history, key=lambda record: record["val/loss"])

    assert not {"script", "img", "link", "b"} & set(page.tags) and not {"src", "href", "onerror"} & page.attributes
    assert {"<b>first", "loss", "accuracy", "val", "stepping"} <= set(page.texts) and page.tags.count("polyline") >= 4
    assert any(row[:3] == ["marked", str(best["step"]), f"val/loss {best['val/loss']:.4g}"] for row in page.rows)
    validation_share = np.mean(toy.make_data(20, seed=1)["label"] == 1)
    assert ["", HOSTILE, f"{best[f'share/{HOSTILE}']:.4g}", f"{validation_share:.4g}"] in page.rows
    assert ["", f"metadata.{HOSTILE}", HOSTILE] in page.rows and ["", "batch_size", "16"] in page.rows


def test_report_compares_runs_and_marks_the_settings_that_differ(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(tmp_path / "second", workers=1)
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


def test_named_validation_sets_are_not_taken_for_classes():
    record = {"step": 1, "val/noisy/loss": 1, "val/noisy/examples": 2, "val/noisy/iou/car": 3, "iou/car": 4}
    assert split_metrics(record) == (
        {"val/noisy/loss": 1, "val/noisy/examples": 2},
        {"val/noisy/iou": {"car": 3}, "iou": {"car": 4}},
    )


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1), st.sampled_from([1, 500]))
def test_any_finite_curve_is_drawn_inside_a_small_chart(values, repeats):
    overview = Overview()
    for step, value in enumerate(values * repeats, start=1):
        overview._add({"kind": "train", "step": step, "loss": value}, ["loss"])
    svg = chart("loss", [Curve("train", overview.curves()["train"]["loss"], 0)])
    points = np.array([pair.split(",") for pair in re.search(r'points="(.*?)"', svg)[1].split()], float)
    assert len(svg) < 30_000 and (points >= 0).all() and (points <= [420, 220]).all()


@pytest.mark.external
def test_a_real_browser_shows_the_text_and_runs_none_of_it(run, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("no chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += f" disable-sync dump-dom user-data-dir={tmp_path}" + " no-sandbox" * (os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), "--host-resolver-rules=MAP * ~NOTFOUND"]
    shown = subprocess.run([*command, (run[0] / "report.html").as_uri()], capture_output=True, text=True, timeout=120)
    assert "<title>&lt;b&gt;first</title>" in shown.stdout and HOSTILE in Page(shown.stdout).texts
