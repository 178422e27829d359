"""Bad input is refused with its cause."""

from collections import UserList

import numpy as np
import optax
import pytest

import jaxpar
from tests.toy import Net, as_list, logits_of, loss, make_data, make_trainer

DATA = make_data(20)


def ragged(index):
    examples = as_list(DATA)
    examples[index]["x"] = np.zeros(5, np.float32)
    return examples


def fit(data=DATA, loss=loss, **options):
    make_trainer(loss=loss).fit(data, **{"epochs": 1, "shuffle": False, **options})


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: fit([]), "data is empty"),
        (lambda: fit({"x": np.zeros((0, 6))}), "data is empty"),
        (lambda: fit(val={}), "data is empty"),
        (lambda: make_trainer().predict([], logits_of), "data is empty"),
        (lambda: fit(ragged(3)), r"ragged: 'x' has shape \(5,\) in example 3, but \(6,\) in example 0"),
        (lambda: fit(ragged(16)[:17]), r"ragged: 'x' has shape \(5,\) in the batch of example 16"),
        (lambda: fit([{"x": 1.0}, {"y": 1.0}]), r"example 1 has the fields \['y'\]"),
        (lambda: fit({"x": [[1, 2], [3]]}), "'x' have different shapes"),
        (lambda: fit({**DATA, "label": DATA["label"][:5]}), "label has 5, x has 20"),
        (lambda: fit("data/train.csv"), "__len__ and __getitem__"),
        (lambda: fit((DATA["x"], DATA["label"])), "tuple of arrays"),
        (lambda: fit({"train": UserList(as_list(DATA))}), r"one split, such as data\['train'\]"),
        (lambda: fit(make_data(3), drop_last=True), "drop_last leaves no step"),
        (lambda: fit(epochs=None), "epochs=, steps= or both"),
        (lambda: fit(sampler=lambda seed, epoch: [range(17)]), r"1 to batch_size \(16\)"),
        (lambda: fit(sampler=lambda seed, epoch: [[-1]]), "from 0 to 19"),
        (lambda: fit(sampler=lambda seed, epoch: []), "no step"),
        (lambda: make_trainer().evaluate(DATA, sampler=lambda seed, epoch: [range(16)]), "leaves out"),
        (lambda: fit(collate=lambda examples: {"x": np.zeros(3)}), "collate got 16 examples"),
        (lambda: fit(loss=lambda m, b: jaxpar.Penalty(loss(m, b)[0])), "Sum it to a scalar"),
        (lambda: fit(loss=lambda m, b: (loss(m, b)[0], m(b["x"]))), "metrics in a dict"),
        (lambda: fit(loss=lambda m, b: (loss(m, b)[0], {"examples": b["label"]})), "Rename 'examples'"),
        (lambda: fit(loss=lambda m, b: None), "is a NoneType"),
        (lambda: fit(loss=lambda m, b: jaxpar.Mean(m(b["x"]), np.ones(3))), "weights need the shape"),
        (lambda: fit(loss=lambda m: 0), r"must take \(model, batch\)"),
        (lambda: make_trainer().predict(DATA, lambda m, b: m(b["x"]).sum()), "one row per example"),
        (lambda: make_trainer(devices=9), r"9 devices were asked for, but JAX has only 8.*cpu_devices=9"),
        (lambda: make_trainer(devices=0), "devices must be a whole number of at least 1"),
        (lambda: make_trainer(batch_size=2.5), "batch_size must be a whole number"),
        (lambda: make_trainer(accumulate=17), "can't cut a batch of 16"),
        (lambda: make_trainer(strategy="shard"), "Did you mean 'sharded'"),
        (lambda: make_trainer(precision="bf16"), "Unknown precision"),
        (lambda: make_trainer(trainable="haed"), "matches no parameter"),
        (lambda: make_trainer(ema=0.9), r"jaxpar\.Ema"),
        (lambda: make_trainer(callbacks=[print]), "not a callback"),
        (lambda: make_trainer(Net), "nnx.Module, a bound Linen module or a pytree"),
        (lambda: make_trainer(optimizer=optax.adam), "optax transformation"),
        (lambda: make_trainer().restore(), "no run folder"),
        (lambda: make_trainer().set_scalar("lr", 1), "Unknown scalar"),
        (lambda: jaxpar.optim.optimizer("adamx", 1), "Did you mean"),
        (lambda: jaxpar.init(cpu_devices=3), "came too late"),
    ],
)
def test_the_cause_is_named(action, message):
    with pytest.raises(jaxpar.InputError, match=message):
        action()


def test_a_missing_or_unwritable_folder(tmp_path):
    with pytest.raises(jaxpar.InputError, match="absent doesn't exist"):
        jaxpar.load_weights(Net(), tmp_path / "absent")
    (tmp_path / "file").write_text("mine")
    for out in (tmp_path / "file", tmp_path / "file" / "run"):
        with pytest.raises(jaxpar.InputError, match=f"Can't write to {out}"):
            make_trainer(out=out).fit(DATA, epochs=1)
    assert (tmp_path / "file").read_text() == "mine"


def test_a_trainer_under_a_launcher_needs_init(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(jaxpar.InputError, match=r"torchrun started this process as rank 1 of 2.*jaxpar\.init"):
        make_trainer()
