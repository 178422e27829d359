import json
import shutil

import numpy as np
import optax
import pytest
from flax import nnx

import jaxpar
from tests.toy import Net, as_list, assert_close, jitter, make_data, make_trainer

DATA = jaxpar.data.map(make_data(), jitter)
MOMENTUM = optax.sgd(0.1, momentum=0.9)


def steps_in(run):
    return sorted(int(path.name) for path in (run / "checkpoints").iterdir() if path.name.isdigit())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def logged(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key != "examples_per_second"} for line in lines]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = tmp_path_factory.mktemp("finished")
    trainer = make_trainer(optimizer=MOMENTUM, out=run, ema=jaxpar.Ema(0.9))
    return run, trainer, trainer.fit(DATA, epochs=3, log_every=4)


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


@pytest.mark.parametrize("stop", [7, 10])
def test_a_resume_is_bit_identical_with_another_worker_count(finished, tmp_path, stop):
    make_trainer(optimizer=MOMENTUM, out=tmp_path, workers=0).fit(DATA, steps=stop, log_every=4)
    resumed = make_trainer(Net(seed=5), MOMENTUM, out=tmp_path, workers=3)
    assert resumed.step == stop
    assert resumed.fit(DATA, epochs=3, log_every=4) == finished[2]
    assert_close(resumed.model, finished[1].model, atol=0)
    assert logged(tmp_path) == logged(finished[0])


@pytest.mark.slow
def test_checkpoints_move_between_all_strategies_and_device_counts(finished, tmp_path):
    legs = [("fsdp", 8, 3), ("pmap", 3, 9), ("fsdp", 2, 12), ("sharded", 4, 17), ("pmap", 1, 21)]
    for strategy, devices, steps in legs:
        trainer = make_trainer(
            optimizer=MOMENTUM, out=tmp_path, strategy=strategy, devices=devices, ema=jaxpar.Ema(0.9)
        )
        trainer.fit(DATA, steps=steps)
    assert_close(trainer.model, finished[1].model)
    assert_close(trainer.ema_model, finished[1].ema_model)


def test_weights_load_without_a_trainer_and_change_nothing(finished):
    run, trainer, _ = finished
    before, model = contents(run), Net(seed=3)
    assert_close(jaxpar.load_weights(model, run), trainer.model, atol=0)
    assert_close(jaxpar.load_weights(model, run, 21, ema=True), trainer.ema_model, atol=0)
    assert_close(model, Net(seed=3), atol=0)
    assert contents(run) == before
    with pytest.raises(jaxpar.InputError, match=r"no checkpoint 3.*\[14, 21\]"):
        jaxpar.load_weights(model, run, 3)
    with pytest.raises(jaxpar.InputError, match="another model"):
        jaxpar.load_weights(Net(width=4), run)


def train_with_scores(run, scores, epochs, **policy):
    checkpoints = jaxpar.Checkpoints(**{"keep_latest": 1, "keep_best": 2, "best_by": "accuracy", **policy})
    trainer = make_trainer(out=run, checkpoints=checkpoints)
    trainer.fit(make_data(5), epochs=epochs, val=lambda trainer: {"accuracy": scores[trainer.step - 1]})
    return trainer


def test_the_latest_is_kept_beside_the_best(tmp_path):
    trainer = train_with_scores(tmp_path, [0.9, 0.5, 0.4, 0.3], 4)
    assert steps_in(tmp_path) == [1, 2, 4]
    assert make_trainer(out=tmp_path).step == 4
    trainer.restore("best")
    assert trainer.step == 1
    assert_close(jaxpar.load_weights(Net(), tmp_path), trainer.model, atol=0)


@pytest.mark.slow
def test_nan_is_never_best(tmp_path):
    scores = [np.nan, 0.4, np.nan, 0.6, 0.5]
    with pytest.raises(jaxpar.InputError, match=r"no best checkpoint.*NaN"):
        train_with_scores(tmp_path, scores, 1).restore("best")
    train_with_scores(tmp_path, scores, 4)
    trainer = train_with_scores(tmp_path, scores, 5)
    trainer.restore("best")
    assert (trainer.step, steps_in(tmp_path)) == (4, [4, 5])


def test_a_best_score_between_saves_is_saved_and_ties_keep_the_earlier(tmp_path):
    train_with_scores(tmp_path, [0.3, 0.1, 0.1, 0.2], 4, every_epochs=None, keep_best=1, higher_is_better=False)
    assert steps_in(tmp_path) == [2, 4]


def test_an_unknown_metric_is_named(tmp_path):
    with pytest.raises(jaxpar.InputError, match=r"no metric 'acc'.*val/accuracy"):
        train_with_scores(tmp_path, [0.5], 1, best_by="acc")


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({"every_steps": 4}, [3, 4, 6, 7]),
        ({"every_epochs": 2}, [6, 7]),
        ({"every_minutes": 1e-9}, [1, 2, 3, 4, 5, 6, 7]),
    ],
)
def test_saves_by_steps_epochs_or_minutes(tmp_path, policy, expected):
    # The clock is read between dispatches, and a list of examples takes one step to each.
    data = as_list(make_data(40)) if "every_minutes" in policy else make_data(40)
    make_trainer(out=tmp_path, checkpoints=jaxpar.Checkpoints(keep_latest=9, **policy)).fit(data, steps=7)
    assert steps_in(tmp_path) == expected


@pytest.mark.parametrize(
    ("options", "fit_options", "message"),
    [
        ({"model": Net(width=4)}, {}, r"another model \(head/kernel has shape \(8, 3\) in the run and \(4, 3\) here"),
        ({"batch_size": 8}, {}, r"another batch size \(16 in the run, 8 here\)"),
        ({"seed": 1}, {}, r"another seed \(0 in the run, 1 here\)"),
        ({"optimizer": optax.adam(0.1)}, {}, "another optimizer"),
        ({}, {"data": make_data(100)}, r"another data length \(103 in the run, 100 here\)"),
        ({}, {"drop_last": True}, "drop_last"),
    ],
)
def test_another_run_is_refused_and_nothing_is_overwritten(run, options, fit_options, message):
    before = contents(run)
    with pytest.raises(jaxpar.InputError, match=message):
        make_trainer(**{"optimizer": MOMENTUM, "out": run, **options}).fit(**{"data": DATA, "epochs": 4, **fit_options})
    assert contents(run) == before


@pytest.mark.parametrize("name", ["config.json", "checkpoints/21/checkpoint.json"])
def test_a_newer_format_is_refused(run, name):
    (run / name).write_text(json.dumps({**json.loads((run / name).read_text()), "format_version": 4}))
    with pytest.raises(jaxpar.InputError, match=r"format version 4.*Upgrade jaxpar"):
        make_trainer(optimizer=MOMENTUM, out=run)


def test_someone_elses_config_is_not_overwritten(tmp_path):
    (tmp_path / "config.json").write_text('{"hidden_size": 768}')
    with pytest.raises(jaxpar.InputError, match="not written by jaxpar"):
        make_trainer(out=tmp_path)


def largest_file(checkpoint):
    return max(checkpoint.glob("arrays-*/**/d/*"), key=lambda path: path.stat().st_size)


def flip_a_bit(checkpoint):
    data = bytearray(largest_file(checkpoint).read_bytes())
    data[len(data) // 2] ^= 1
    largest_file(checkpoint).write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda folder: largest_file(folder).unlink(),
        lambda folder: (folder / "checkpoint.json").write_text(""),
    ],
)
def test_a_damaged_newest_checkpoint_falls_back_and_is_not_deleted(finished, run, damage, capsys):
    damage(run / "checkpoints" / "21")
    damaged = sorted(contents(run / "checkpoints" / "21").values())

    trainer = make_trainer(optimizer=MOMENTUM, out=run)
    assert trainer.step == 14
    assert "21 is damaged" in capsys.readouterr().err
    trainer.fit(DATA, epochs=3, log_every=4)
    assert_close(trainer.model, finished[1].model, atol=0)
    assert sorted(contents(run / "checkpoints" / "set-aside").values()) == damaged
    assert logged(run) == logged(finished[0])


@pytest.mark.parametrize("damage", [flip_a_bit, lambda folder: (folder / "checkpoint.json").write_text("")])
def test_no_other_weights_pass_for_a_damaged_checkpoints(tmp_path, damage):
    train_with_scores(tmp_path, [0.1, 0.9, 0.5, 0.2], 4)
    best, second, latest = steps_in(tmp_path)
    damage(tmp_path / "checkpoints" / str(best))
    with pytest.raises(jaxpar.InputError, match=f"may be the best.* step {second}"):
        jaxpar.load_weights(Net(), tmp_path)
    jaxpar.load_weights(Net(), tmp_path, "latest")
    damage(tmp_path / "checkpoints" / str(latest))
    with pytest.raises(jaxpar.InputError, match="may be the latest"):
        make_trainer(start_from=tmp_path)
    jaxpar.load_weights(Net(), tmp_path, second)


def test_with_every_checkpoint_damaged_it_does_not_start_over(run):
    for step in steps_in(run):
        flip_a_bit(run / "checkpoints" / str(step))
    with pytest.raises(jaxpar.InputError, match="no sound checkpoint"):
        make_trainer(optimizer=MOMENTUM, out=run)


def test_two_runs_cannot_write_one_folder(tmp_path):
    second = make_trainer(out=tmp_path)

    class Intruder(jaxpar.Callback):
        def on_step(self, trainer, logs):
            with pytest.raises(jaxpar.InputError, match="Another run is writing"):
                second.fit(DATA, steps=1)

    make_trainer(out=tmp_path, callbacks=[Intruder()]).fit(DATA, steps=1)
    with pytest.raises(jaxpar.InputError, match="Another run has written"):
        second.fit(DATA, steps=2)


def test_a_rerun_may_change_the_rate_add_an_average_and_keeps_its_scalars(tmp_path):
    first = make_trainer(optimizer=jaxpar.optim.optimizer("sgd", 0.1), out=tmp_path)
    first.set_scalar("lr_scale", 0.5)
    first.fit(DATA, steps=2)
    second = make_trainer(optimizer=jaxpar.optim.optimizer("sgd", 0.5), out=tmp_path, ema=jaxpar.Ema())
    assert_close(second.ema_model, first.model, atol=0)
    assert second.fit(DATA, epochs=1)[0]["learning_rate"] == 0.25


def test_odd_names_shapes_and_types_survive(tmp_path):
    params = {"a.b": np.ones(2), "a": {"b": np.ones(()), "é ü": np.ones((0, 3))}, "n": np.arange(3), "f": nnx.relu}
    options = {
        "loss": lambda p, b: p["f"](p["a.b"].sum() * p["a"]["b"] * b["x"]),
        "out": tmp_path,
        "precision": "float64",
    }
    first = make_trainer(params, **options)
    first.fit({"x": np.ones(2) / 3}, steps=1)
    for loaded in (make_trainer(params, **options).model, jaxpar.load_weights(params, tmp_path)):
        assert loaded.pop("f") is nnx.relu
        assert_close(loaded, {name: value for name, value in first.model.items() if name != "f"}, atol=0)
