"""The examples and the manual's code run, and its links lead somewhere."""

import ast
import json
import re
import signal
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxpar
from tests.cluster import jobs
from tests.conftest import ROOT
from tests.experiments.shared.commands import python

PAGES = {page.name: page for page in [ROOT / "README.md", ROOT / "BUILD_NOTES.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks_of(page, fence="python"):
    """Those fenced as `py` are fragments, or need more than the page's other code."""
    return re.findall(rf"^```{fence}\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def code_of(page):
    return "\n".join(blocks_of(page))


def last_line(done):
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1].removeprefix("[rank 0] ")


MARKS = {"README.md": (), "from-pytorch.md": pytest.mark.external, "models.md": pytest.mark.external}


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=MARKS.get(page, pytest.mark.slow)) for page in PAGES if code_of(page)]
)
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(code_of(page))
    done = python("page.py")
    said = re.sub(r"Warning: Training goes on from step.*", "", done.stderr)  # A rollback names what it sets aside.
    assert done.returncode == 0 and "Warning" not in said, done.stderr


@pytest.mark.external
@pytest.mark.parametrize("version", [0, 1], ids=["DDP", "jaxpar"])
def test_the_readmes_pytorch_script_learns_under_torchrun(version, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    start, *versions = blocks_of("README.md", "py")[-3:]
    score = "assert (net.eval()(x).argmax(1) == dataset.tensors[1]).float().mean() > 0.9"
    (tmp_path / "train.py").write_text(start + versions[version] + score)
    flags = "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", jobs.free_port(3)
    done = python("-m", "torch.distributed.run", *flags, "train.py")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page].read_text(), flags=re.DOTALL)
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_api_page_has_every_public_name():
    text = PAGES["api.md"].read_text()
    packages = [jaxpar, jaxpar.cluster, jaxpar.data, jaxpar.metrics, jaxpar.nn, jaxpar.optim, jaxpar.parallel]
    packages += [jaxpar.lm, jaxpar.models, jaxpar.pytorch]
    names = [name for package in packages for name in package.__all__]
    names += [name for name in vars(jaxpar.Trainer) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", text)] == []


EXAMPLES = {
    "linen_cnn": lambda found: found["accuracy"] > 0.85,
    "gan": lambda found: abs(found["radius"] - 2) < 0.2 and found["spread"] < 0.3,
    "teacher": lambda found: found["last loss"] < found["first loss"] / 2 and found["accuracy"] > 0.85,
    "codebook": lambda found: found["error"] < found["variance"] / 3,
    "fixmatch": lambda found: found["fixmatch"] > max(0.9, found["labelled alone"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_learns_with_no_warning(name):
    done = python(ROOT / f"examples/{name}.py")
    assert EXAMPLES[name](ast.literal_eval(last_line(done))) and "Warning" not in done.stderr


@pytest.mark.slow
def test_a_newcomers_tour(tmp_path):
    """Four devices, Ctrl-C, two processes to finish, then a comparison and an export."""
    script, run = ROOT / "examples/own_model.py", tmp_path / "run"
    with jobs.Job([sys.executable, script, run, "1000"], tmp_path / "output.txt") as job:
        job.wait_until(lambda: "epoch 1 " in job.output)
        job.process.send_signal(signal.SIGINT)
        assert job.finish() == 130 and "the same command continues it" in job.output
    epochs = json.loads(last_line(python("-m", "jaxpar", "inspect", run, "--json")))["history"][-1]["epoch"] + 2

    resumed = python("-m", "jaxpar", "launch", "--processes", 2, "--cpu-devices", 2, "--", script, run, epochs)
    undisturbed = python(script, tmp_path / "other", epochs)
    scores = ast.literal_eval(re.search(r"\{'loss.*", resumed.stdout)[0])
    assert scores == pytest.approx(ast.literal_eval(last_line(undisturbed)), abs=5e-3) and scores["accuracy"] > 0.9

    last_line(python("-m", "jaxpar", "report", run, tmp_path / "other", "--out", tmp_path / "both.html"))
    last_line(python("-m", "jaxpar", "export", run, tmp_path / "model.safetensors"))
    assert np.shape(load_file(tmp_path / "model.safetensors")["hidden/kernel"]) == (2, 64)
