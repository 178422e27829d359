"""What `trainer.log` takes, a run's last line, and logs that are removed during `fit`."""

import io
import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jaxpar
from jaxpar.__main__ import main
from jaxpar.report import Callbacks, Logbook, own_record, read_records
from jaxpar.storage import Location
from tests.report.test_page import Page, pictures
from tests.runs.test_reruns import ONES, line
from tests.storage.conftest import gcs, stand_in  # noqa: F401

RGB = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8)


def logged(value):
    return np.asarray(Image.open(io.BytesIO(own_record({"x": value}, 0)["x"])))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (RGB, RGB),
        (RGB / 255, RGB),
        (jnp.asarray(RGB)[None], RGB),
        (Image.fromarray(RGB), RGB),
        (RGB[..., :1].astype(int), RGB[..., 0]),
        (np.eye(2, dtype=bool), [[255, 0], [0, 255]]),
        (jnp.array([[1, 0.5, jnp.nan]], jnp.bfloat16), [[255, 128, 0]]),
    ],
)
def test_an_image_keeps_its_pixels(value, expected):
    np.testing.assert_array_equal(logged(value), expected)


def test_a_batch_is_a_grid_of_a_bounded_size():
    batch = np.stack([RGB, RGB[::-1], 255 - RGB])
    for value in (batch, list(batch), [Image.fromarray(each) for each in batch]):
        grid = logged(value)[..., :3]
        np.testing.assert_array_equal([grid[:5, :6], grid[:5, 8:], grid[7:, :6]], batch)
    assert logged(np.zeros((9, 8, 8))).shape[:2] == (28, 28)
    assert logged(np.zeros((10, 5000), bool)).shape == (4, 2048)


def test_numbers_and_text_keep_their_kind():
    record = own_record({"a": jnp.bfloat16(2), "b": True, "c": "3", "d": ["x", "y"], "e": "z" * 10**6}, 7)
    assert record == {"step": 7, "a": 2, "b": 1, "c": "3", "d": "x\n\ny", "e": "z" * 100_000 + "…"}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.zeros((3, 8, 8)), "moveaxis"),
        (np.zeros((2, 3, 8, 8)), "moveaxis"),
        (RGB / 127.5 - 1, "floats from 0 to 1"),
        (RGB.astype(float), "floats from 0 to 1"),
        (np.full((2, 2), 256), "from 256 to 256"),
        (np.zeros((1025, 2, 2)), "1,025 images"),
        ([], "0 images"),
        *((value, "single numbers, text and images") for value in (np.zeros(4), None, {"a": 1}, 1j, b"x", ["a", RGB])),
    ],
)
def test_what_is_no_clear_image_is_refused(value, message):
    with pytest.raises(jaxpar.InputError, match=message):
        own_record({"x": value}, 0)


@pytest.mark.parametrize("place", ["disk", pytest.param("gcs", marks=pytest.mark.slow)])
def test_images_and_text_follow_a_resume_and_a_rollback(place, request, tmp_path, capsys):
    class Samples(jaxpar.Callback):
        def on_epoch(self, trainer, logs):
            shade = round(-100 * logs["loss"])
            trainer.log({"image": np.full((2, 2), shade), "text": f"shade {shade}"})

    sweep = str(tmp_path) if place == "disk" else request.getfixturevalue("gcs")
    line(out=f"{sweep}/a", callbacks=[Samples()]).fit(ONES, epochs=3)
    trainer = line(out=f"{sweep}/a", callbacks=[Samples()])
    trainer.restore(4)
    trainer.set_scalar("lr_scale", 0.0)
    trainer.fit(ONES, epochs=4)

    html = (Location.of(sweep) / "a/report.html").read().decode()
    assert [picture.max() for picture in pictures(html)] == [5, 25, 40, 40]
    assert [text.strip() for text in Page(html).texts if "shade" in text] == [f"shade {n}" for n in (5, 25, 40, 40)]
    (Location.of(sweep) / "a/media").delete()
    assert main(["report", sweep]) == 0 and capsys.readouterr().out == f"{sweep}/comparison.html\n"
    assert b"Its file is missing" in (Location.of(sweep) / "comparison.html").read()


def test_many_large_images_make_a_small_page(tmp_path):
    trainer, rng = line(out=tmp_path), np.random.default_rng(0)
    for _ in range(8):
        trainer.log({"noise": rng.random((600, 600, 3))})
    trainer.fit(ONES, steps=1)
    html = (tmp_path / "report.html").read_text()
    assert len(pictures(html)) == 6 and len(html) < 1.5e6


def test_logged_numbers_reach_the_console_but_do_not_flood_it(capsys):
    class Logging(jaxpar.Callback):
        def on_step(self, trainer, logs):
            trainer.log({"often": 1})

        def on_epoch(self, trainer, logs):
            trainer.log({"bleu": trainer.step / 8})

    line(callbacks=[Logging()], quiet=False).fit(ONES, epochs=3)
    shown = capsys.readouterr().err
    assert all(f"step {step}  bleu {step / 8}" in shown for step in (2, 4, 6)) and shown.count("often") < 6
    line(callbacks=[Logging()]).fit(ONES, epochs=1)
    assert not capsys.readouterr().err


def lines_of(run):
    return [json.loads(text) | {"examples_per_second": 0} for text in (run / "metrics.jsonl").read_text().splitlines()]


def test_a_fit_that_ends_inside_an_epoch_has_a_last_line_until_it_goes_on(tmp_path, capsys):
    data, run = {"x": np.ones(40, np.float32)}, tmp_path / "stopped"
    trainer = line(out=run, quiet=False)
    history = trainer.fit(data, steps=3)
    assert "step 3  loss -0.1" in capsys.readouterr().err
    line(out=run).save()
    assert lines_of(run) == [{"kind": "end", **history[0], "examples_per_second": 0}]
    assert ["", "loss", "-0.1"] in Page((run / "report.html").read_text()).rows

    trainer = line(out=run)
    trainer.log({"mine": 1})
    trainer.fit(data, steps=5, log_every=4)
    history = trainer.fit(data, steps=13, log_every=4)
    undisturbed = line(out=tmp_path / "whole")
    assert history == undisturbed.fit(data, steps=13, log_every=4)
    assert lines_of(run)[0]["mine"] == 1 and lines_of(run)[1:] == lines_of(tmp_path / "whole")
    curves = [(each / "report.html").read_text().split("<polyline")[1] for each in (run, tmp_path / "whole")]
    assert curves[0].partition("</figure>")[0] == curves[1].partition("</figure>")[0]


def test_removing_the_views_of_a_run_during_fit_loses_no_step(tmp_path):
    class Tidy(jaxpar.Callback):
        def on_step(self, trainer, logs):
            for name in ("tensorboard", "logs") if trainer.step == 3 else ():
                shutil.rmtree(tmp_path / name)

    line(out=tmp_path, callbacks=[Tidy()]).fit(ONES, steps=6, log_every=1)
    assert [each["step"] for each in lines_of(tmp_path) if each["kind"] == "train"] == [1, 2, 3, 4, 5, 6]
    assert line(out=tmp_path).step == 6 and any((tmp_path / "tensorboard").iterdir())


def test_a_kill_after_the_last_line_is_taken_back_loses_no_line_before_it(gcs):  # noqa: F811
    def logbook():
        return Logbook(Location.of(gcs), Callbacks([], Location), {})

    stopped, resumed = logbook(), logbook()
    for kind in ("train", "end"):
        stopped.add(kind, {"step": 34, "epoch": 1, "loss": 1.0})
    stopped.close_files()
    resumed.rewind(34, is_validating=False)
    resumed.add("train", {"step": 36, "epoch": 1, "loss": 1.0})  # It isn't flushed, as when the job is killed now.
    stored = [(record["kind"], record["step"]) for record in read_records(Location.of(gcs))]
    resumed.close_files()
    assert stored[0] == ("train", 34) and ("end", 34) not in stored
