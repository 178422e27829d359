"""TensorBoard's events, profiles, the summary of time, and the compilation cache."""

import gzip
import io
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxpar
from tests import toy
from tests.experiments.shared.commands import python


@pytest.mark.external
@pytest.mark.filterwarnings("ignore:html5lib")
def test_the_real_tensorboard_reads_a_run_that_went_back_and_shows_each_step_once(tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.plugin_util import markdown_to_safe_html
    from tensorboard.util.tensor_util import make_ndarray

    trainer, data = toy.make_trainer(out=tmp_path), toy.make_data()
    trainer.fit(data, epochs=3, val=data, log_every=5)
    trainer.log({"picture": np.ones((2, 3)), "text": "abandoned"})
    trainer.restore(14)
    trainer.set_scalar("lr_scale", 0.1)
    history = trainer.fit(data, epochs=4, val=data, log_every=5)

    trainer.log({"picture": np.eye(2), "text": "# *mine*\n<b>"})

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    [picture], [text] = (events.Tensors(tag) for tag in ("picture", "text"))
    assert np.asarray(Image.open(io.BytesIO(picture.tensor_proto.string_val[2]))).tolist() == [[255, 0], [0, 255]]
    shown = markdown_to_safe_html(text.tensor_proto.string_val[0])
    assert shown == "<pre><code># *mine*\n&lt;b&gt;\n</code></pre>" and "text" in events.ActivePlugins()
    assert [event.step for event in events.Tensors("train/loss")] == [5, 10, 15, 20, 25]
    for tag, key in (("val/accuracy", "val/accuracy"), ("epoch/loss", "loss")):
        shown = {event.step: make_ndarray(event.tensor_proto).item() for event in events.Tensors(tag)}
        assert shown == pytest.approx({record["step"]: record[key] for record in history})
    assert "tensorflow" not in sys.modules


@pytest.mark.parametrize(("tuning", "program", "dispatches"), [("off", "train_step", 3), ("on", "train_steps", 1)])
def test_a_profile_covers_its_steps_and_no_others(tmp_path, monkeypatch, tuning, program, dispatches):
    monkeypatch.setenv("JAXPAR_TUNING", tuning)
    toy.make_trainer(out=tmp_path).fit(toy.make_data(), steps=7, profile=(3, 5))

    (trace,) = tmp_path.glob("tensorboard/plugins/profile/*/perfetto_trace.json.gz")
    names = [event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]]
    assert names.count(f"PjitFunction({program})") in (dispatches, 2 * dispatches)  # Some versions note each twice.


@pytest.mark.parametrize(("profile", "message"), [((5, 3), "last step"), (4, "first and the last"), ((1, 2), "out=")])
def test_a_bad_profile_is_refused(profile, message):
    with pytest.raises(jaxpar.InputError, match=message):
        toy.make_trainer().fit(toy.make_data(), steps=1, profile=profile)


@pytest.mark.parametrize("slow", ["waiting for data", "validating", "callbacks"])
def test_time_goes_to_the_phase_that_took_it(tmp_path, slow, monkeypatch):
    monkeypatch.setattr("jaxpar.report._progress._STARVED_SECONDS", 0.5)

    def pause(phase, result=None):
        time.sleep(0.25 * (phase == slow))
        return result

    class Pausing:
        def on_epoch(self, trainer, logs):
            pause("callbacks")

    data = jaxpar.data.map(toy.make_data(1), lambda example, rng: pause("waiting for data", example))
    trainer = toy.make_trainer(out=tmp_path, workers=0, callbacks=[Pausing()])
    trainer.fit(data, epochs=4, val=lambda trainer: pause("validating", {"score": 0}))

    seconds = json.loads((tmp_path / "logs/time.json").read_text())
    assert [phase for phase in ("waiting for data", "stepping", "validating", "callbacks") if seconds[phase] >= 1] == [
        slow
    ]
    assert seconds["compiling"] > 0 and seconds["saving"] > 0
    log = (tmp_path / "logs/rank-0.log").read_text()
    assert "Time: " in log and log.count("The loader is the limit") == (slow == "waiting for data")


COMPILE = """
import jax, jaxpar
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
jaxpar.init(compilation_cache=True)
jax.jit(lambda x: sum(jax.numpy.sort(x * n).cumsum() for n in range(30)))(jax.numpy.ones(40))
print(sum(hits))
"""


def test_a_second_start_reads_its_compiled_programs_from_the_cache(monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    first, second = (python("-c", COMPILE) for _ in range(2))
    assert int(first.stdout) == 0 < int(second.stdout) and not second.stderr
    assert any(Path(os.environ["JAXPAR_CACHE"], "compiled").iterdir())
