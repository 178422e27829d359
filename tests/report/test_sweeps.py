"""`inspect` and `report` on a folder of runs."""

import base64
import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote

import numpy as np
import optax
import pytest

import jaxpar
from jaxpar.__main__ import main
from tests.experiments.shared.commands import python, snapshot
from tests.report.conftest import HOSTILE
from tests.report.test_page import Page
from tests.runs.test_reruns import ONES, line
from tests.test_manual import code_of


class Odd(jaxpar.Callback):
    def on_epoch(self, trainer, logs):
        trainer.log({"oddness": logs["loss"]})


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """After four steps the validation loss is -4 times the rate, under SGD and under Adam."""
    folder = tmp_path_factory.mktemp("sweep")
    for name, optimizer in {"a": optax.sgd(0.1), "b": optax.sgd(0.3), "more/c": optax.adam(0.2)}.items():
        line(optimizer, out=folder / name, callbacks=[Odd()]).fit(ONES, epochs=2, val=ONES)
    with pytest.raises(ZeroDivisionError):
        line(out=folder / "failed").fit(ONES, epochs=2, val=lambda trainer: 1 / 0)
    for name, config in (("cut", '{"format_ver'), ("hollow", '{"format_version": 2}')):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(config)
    (folder / "lost/checkpoints").mkdir(parents=True)
    (folder / "best").symlink_to("b")
    (folder / "config.json").write_text("the sweep's own")
    return folder


def ranking(capsys, *arguments):
    assert main(["inspect", "--json", *map(str, arguments)]) == 0
    return {row["run"]: row for row in json.loads(capsys.readouterr().out)["runs"]}


def test_runs_are_ranked_with_the_settings_that_differ_and_the_rest_are_listed(sweep, capsys):
    before, rows = snapshot(sweep), ranking(capsys, sweep)
    assert list(rows) == ["b", "more/c", "a", "failed", "cut", "hollow", "lost"]
    assert [rows[name]["best"] for name in ("b", "more/c", "a")] == pytest.approx([-1.2, -0.8, -0.4], abs=1e-4)
    assert rows["more/c"]["settings"] == {"optimizer.name": "adam", "optimizer.learning_rate": 0.2}
    assert [row["state"].partition(":")[0] for row in rows.values()] == [*["finished"] * 3, "failed", *["damaged"] * 3]
    assert "ZeroDivisionError" in rows["failed"]["state"] and "rank" not in rows["failed"]

    assert main(["inspect", str(sweep)]) == 0 and snapshot(sweep) == before
    assert re.search(r"^1 +b +-1.2 +4 +-1.2 +4 +sgd +0.3 +finished$", capsys.readouterr().out, re.MULTILINE)


def test_a_metric_of_unknown_direction_is_never_guessed(sweep, capsys):
    assert main(["inspect", str(sweep), "--by", "oddness"]) == 2 and "--best highest" in capsys.readouterr().err
    assert main(["inspect", str(sweep), "--by", "typo"]) == 2 and "val/loss" in capsys.readouterr().err
    rows = ranking(capsys, sweep, "--by", "oddness", "--best", "highest")
    assert list(rows)[:3] == ["a", "more/c", "b"]
    assert [rows["a"][key] for key in ("best", "at step", "last")] == pytest.approx([-0.05, 2, -0.25])


def test_the_direction_that_the_runs_were_given_ranks_them(tmp_path, capsys):
    policy = jaxpar.Checkpoints(best_by="reach", higher_is_better=True)
    for name, reach in {"near": 1, "far": 2, "nowhere": np.nan}.items():
        line(out=tmp_path / name, checkpoints=policy).fit(ONES, epochs=1, val=lambda _: {"reach": reach})  # noqa: B023
    assert list(ranking(capsys, tmp_path)) == ["far", "near", "nowhere"]


def test_the_page_has_the_same_table_also_for_runs_that_stored_no_settings_of_their_optimizer(sweep, tmp_path):
    for name in ("a", "b"):
        file = shutil.copytree(sweep / name, tmp_path / name) / "config.json"
        config = json.loads(file.read_text())
        del config["settings"]["optimizer"]
        file.write_text(json.dumps(config))
    assert main(["report", str(tmp_path)]) == 0
    rows = Page((tmp_path / "comparison.html").read_text()).rows
    assert rows[1] == ["", "1", "b", "-1.2", "4", "-1.2", "4", "0.3", "finished"]
    assert ["", "oddness", "-0.75", "-0.25"] in rows


# The page may run no script, so a second one frames it and measures what the browser has made of it.
MEASURE = """<iframe src="%s" style="width: %dpx"></iframe><pre></pre><script>onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  document.querySelector("pre").textContent = btoa(encodeURIComponent(JSON.stringify({
    title: page.title,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    images: all("img").map(image => image.naturalWidth > 0 && image.clientWidth > 100),
    ranked: all(".ranking tr").length - 1,
    colours: new Set(all("polyline").map(curve => frames[0].getComputedStyle(curve).stroke)).size,
    texts: all("pre").map(text => text.textContent),
  })));
}</script>"""


def in_browser(browser, page, width, folder):
    (frame := folder / "frame.html").write_text(MEASURE % (page.as_uri(), width))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += f" disable-sync allow-file-access-from-files dump-dom user-data-dir={folder / 'profile'}"
    flags += " no-sandbox" * (os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), "--host-resolver-rules=MAP * ~NOTFOUND"]
    shown = subprocess.run([*command, frame.as_uri()], capture_output=True, text=True, timeout=120).stdout
    return json.loads(unquote(base64.b64decode(re.search(r"<pre>(.*?)</pre>", shown)[1])))


@pytest.mark.external
def test_a_real_browser_shows_the_manuals_sweep_and_runs_no_text(run, tmp_path, monkeypatch):
    if not (browser := shutil.which("chromium")):
        pytest.skip("no chromium")
    monkeypatch.chdir(tmp_path)
    assert python("-c", code_of("reports.md")).returncode == 0 and main(["report", "runs/sweep"]) == 0
    for width in (1280, 380):
        seen = in_browser(browser, tmp_path / "runs/sweep/comparison.html", width, tmp_path)
        assert (seen["ranked"], seen["colours"], seen["images"], seen["overflow"]) == (12, 12, [True] * 12, 0)
    seen = in_browser(browser, run[0] / "report.html", 380, tmp_path)
    assert (seen["title"], seen["texts"], seen["overflow"]) == ("<b>first", [HOSTILE] * 3, 0)
