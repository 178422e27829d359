"""The self-test's failures, and the parts that a CPU can't measure. tests/test_install.py runs the whole command."""

import dataclasses
import json
from functools import partial

import jax
import pytest

import jaxpar
from jaxpar.__main__ import main
from jaxpar.backend._hardware import CHIPS
from jaxpar.models import _blocks
from jaxpar.tools.commands import selftest
from jaxpar.tools.commands.selftest import checks, workloads
from tests.models import cudnn

PARTS = """
import json, os, sys, time
print(json.dumps({"check": "first", "status": "passed", "device": "Chip"}), flush=True)
{"crashes": os.abort, "hangs": lambda: time.sleep(99), "works": int}[sys.argv[1]]()
"""


def results(part):
    return {name: check() for name, check in part()}


def test_a_crash_and_a_hang_are_recorded_and_the_other_parts_still_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(selftest, "_PROGRAM", ("-c", PARTS))
    monkeypatch.setattr(selftest, "_SECONDS", {"crashes": 2, "hangs": 0, "works": 60})

    assert main(["selftest", "--out", "out.json"]) == 1
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["status"], report["device"]) == ("failed", "Chip")
    reasons = [None, "it ended with status -6", None, "it ran out of time", None]
    assert [result.get("reason") for result in report["results"]] == reasons
    assert "On Chip: 3 passed, 2 failed" in capsys.readouterr().out


@pytest.mark.slow
def test_a_missing_gpu_fails_and_leaves_the_file(tmp_path):
    assert main(["selftest", "--out", str(tmp_path / "out.json"), "--devices", "gpu"]) == 1
    [result] = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["status"] == "failed" and "JAX finds no GPU" in result["reason"]


def test_bad_arguments_and_a_launcher_are_refused_at_once(tmp_path, monkeypatch, capsys):
    out = ["--out", str(tmp_path / "out.json")]
    for arguments in (["--out", str(tmp_path)], ["--out", str(tmp_path / "no/out.json")], [*out, "--devices", "x"]):
        assert main(["selftest", *arguments]) == 2
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["selftest", *out]) == 2 and "torchrun started 2" in capsys.readouterr().err


def test_what_a_cpu_cannot_measure_is_never_passed(monkeypatch):
    first = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda *_: first)
    for part in (checks.agreement, checks.attention, checks.memory):
        assert {result["status"] for result in results(part).values()} == {"not measured"}


@pytest.mark.slow
def test_the_attention_part_passes_a_right_kernel_and_fails_one_that_drops_the_mask(monkeypatch):
    kernels, right = cudnn.stand_in(monkeypatch), _blocks.cudnn_attention
    assert {result["status"] for result in results(checks.attention).values()} == {"passed"} and kernels

    monkeypatch.setattr(_blocks, "cudnn_attention", lambda *arrays, causal: right(*arrays[:3], None, causal))
    assert dict(checks.attention())["padding"]()["status"] == "failed"


@pytest.mark.compiler
def test_the_memory_part_compares_both_predictions_with_the_peak(monkeypatch):
    work = workloads.Workload(partial(workloads.mlp, 64, 2), (64,), 16)
    step = work.build, workloads.optimizer(), workloads.loss, work.data(1)
    planned = jaxpar.plan(*step, batch_size=16 * jax.device_count(), hardware=f"h100:{jax.device_count()}")
    monkeypatch.setattr(checks, "_WIDE", work)
    monkeypatch.setattr(checks, "_peak_bytes", lambda: 2 * planned.memory_per_device)
    assert results(checks.memory)["plan"] == {"status": "not measured", "reason": "plan doesn't know the cpu"}

    monkeypatch.setattr(checks, "CHIPS", {"h100": dataclasses.replace(CHIPS["h100"], kind="cpu")})
    assert [results(checks.memory)["plan"][name] for name in ("status", "ratio")] == ["failed", 0.5]
    monkeypatch.setattr(checks, "_peak_bytes", lambda: planned.memory_per_device)
    found = results(checks.memory)
    assert found["plan"]["status"] == "passed" and found["compiled here"]["predicted_bytes"] > 0
    assert results(partial(checks.memory, "fsdp"))["plan"]["predicted_bytes"] != planned.memory_per_device
