"""What an exact run records, and `python -m jaxpar digest`."""

import jaxlib
import numpy as np
import optax
import pytest

import jaxpar
from jaxpar.__main__ import main
from jaxpar.backend import _repeatable
from tests.experiments.shared.commands import snapshot
from tests.toy import make_trainer

ONES = np.ones(32, np.float32)


def slope(params, batch):
    return (params["a"] + params["b"].sum() * batch["x"]) * 2


def train(out, x=ONES, steps=8, lanes=None, log_every=1, every_steps=2, size=3, **options):
    """Step `n` reads `x[4 * (n - 1) : 4 * n]`, which only `b` depends on."""
    model = {"a": np.float32(0), "b": np.zeros(size, np.float32)}
    options |= {"out": out, "checkpoints": jaxpar.Checkpoints(every_steps=every_steps, keep_latest=9)}
    trainer = make_trainer(model, optax.sgd(0.5), slope, batch_size=4, exact=lanes and jaxpar.Exact(lanes), **options)
    trainer.fit({"x": x}, steps=steps, shuffle=False, log_every=log_every)
    return out


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"))


@pytest.fixture
def digest(capsys):
    def command(*arguments):
        capsys.readouterr()
        return main(["digest", *map(str, arguments)]), "".join(capsys.readouterr())

    return command


def test_a_digest_follows_the_arrays_alone(plain, tmp_path, digest):
    before, shorter = snapshot(plain), train(tmp_path, steps=6, log_every=3, devices=2)

    assert digest(plain, "--checkpoint", 6)[1].split()[:3] == digest(shorter)[1].split()[:3]
    assert digest(plain)[1].split()[0] != digest(shorter)[1].split()[0]
    status, text = digest(plain, shorter)
    assert status == 0 and "both runs kept: 2, 4, 6." in text
    assert snapshot(plain) == before


def test_the_first_step_and_array_that_differ_are_named(plain, tmp_path, digest):
    status, text = digest(plain, train(tmp_path, x=np.where(np.arange(32) == 17, 2, ONES)))

    assert status == 1
    assert "checkpoints first differ at step 6, in 1 of" in text and "They are the same at step 4." in text
    assert "The first array is weights/b: 3 of 3 values, by up to 0.25." in text
    assert "metrics first differ at step 5: loss is -32.0 and -38.0" in text
    assert "settings differ in data" in text and "Neither run is exact" in text


@pytest.mark.slow
def test_runs_that_hardly_compare(plain, tmp_path, digest):
    assert "weights/b: float32[3] and float32[2]" in digest(plain, train(tmp_path / "smaller", size=2))[1]
    odd = train(tmp_path / "odd", steps=3, every_steps=3)
    for arguments, message in [
        ((plain, odd), "no sound checkpoint of the same step"),
        ((plain, tmp_path / "absent"), "doesn't exist"),
        ((plain, "--checkpoint", 5), "has no checkpoint 5"),
        ((plain, odd, "--checkpoint", 2), "Leave --checkpoint out"),
    ]:
        status, text = digest(*arguments)
        assert status == 2 and message in text

    damaged = train(tmp_path / "damaged")
    next((damaged / "checkpoints/4").rglob("manifest.ocdbt")).write_bytes(b"")
    assert "both runs kept: 2, 6, 8." in digest(plain, damaged)[1]


@pytest.mark.slow
def test_other_lanes_chips_and_jaxlibs_are_named(tmp_path, said, monkeypatch):
    def warning(steps, lanes, **options):
        said.clear()
        train(tmp_path, steps=steps, lanes=lanes, **options)
        return "".join(said)

    assert warning(1, 2) == warning(2, 2, devices=2) == ""
    stored = jaxpar.read_config(tmp_path)["settings"]
    assert (stored["lanes"], stored["jaxlib"]) == (2, jaxlib.__version__)
    monkeypatch.setattr(_repeatable, "_chip_of", lambda device: "Z80")
    monkeypatch.setattr(jaxlib, "__version__", "9.9")
    text = warning(3, 2)
    assert f"another chip ({stored['chip']} in the run, Z80 here)" in text
    assert f"another jaxlib ({stored['jaxlib']} in the run, 9.9 here)" in text
    text = warning(4, 4, remat=True)
    assert "exact lanes (2 in the run, 4 here)" in text and "another remat" in text
    assert "exact lanes (4 in the run, None here)" in warning(5, None)
