"""An iterable gives what the same examples give as a list in order."""

import itertools
import logging

import numpy as np
import pytest

import jaxpar
from jaxpar import InputError
from tests.data.files import first_steps, records, trainer

EXAMPLES = [{"id": n * n} for n in range(45)]


class Plain:
    def __init__(self):
        self.reads = 0

    def __iter__(self):
        for example in EXAMPLES:
            self.reads += 1
            yield example


class Stateful(Plain):
    place = 0

    def __iter__(self):
        while self.place < len(EXAMPLES):
            self.place, self.reads = self.place + 1, self.reads + 1
            yield EXAMPLES[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def noisy(data):
    return jaxpar.data.map(data, lambda example, rng: {"id": example["id"] + rng.integers(5)})


def fitted(data, field="id", fit=None, **options):
    each = trainer(field, **options)
    each.fit(data, **fit)
    return each


def resumes_exactly(make, tmp_path, field="id", stops=(2, 6), steps=14):
    whole = fitted(make(), field, {"steps": steps})
    for stop in (*stops, steps):
        resumed = fitted(make(), field, {"steps": stop}, out=tmp_path / "run")
    return resumed.model["w"] == whole.model["w"] and resumed.epoch == whole.epoch


@pytest.mark.parametrize("drop_last", [False, True])
def test_fit_evaluate_and_predict(drop_last, processes, tmp_path):
    fit = {"epochs": 2, "shuffle": False, "drop_last": drop_last}
    listed = trainer()
    history = listed.fit(noisy(EXAMPLES), val=EXAMPLES, **fit)
    streamed = trainer(workers=processes if drop_last else 2)
    assert streamed.fit(noisy(Plain()), val=Plain(), **fit) == history
    assert streamed.evaluate(noisy(iter(EXAMPLES))) == listed.evaluate(noisy(EXAMPLES))

    expected = [example["id"] for example in EXAMPLES]
    assert streamed.predict(iter(EXAMPLES), lambda _, batch: batch["id"]).tolist() == expected
    for _ in range(2):
        assert streamed.predict(iter(EXAMPLES), lambda _, batch: batch["id"], out=tmp_path).arrays.tolist() == expected


def test_interrupted_predictions_of_an_iterable_are_unfinished_and_resume(tmp_path):
    def broken():
        yield from EXAMPLES[:42]
        raise OSError("gone")

    with pytest.raises(OSError, match="gone"):
        trainer().predict(broken(), lambda _, batch: batch["id"], out=tmp_path)
    with pytest.raises(InputError, match="unfinished"):
        jaxpar.load_predictions(tmp_path)
    found = trainer(batch_size=4).predict(Plain(), lambda _, batch: -batch["id"], out=tmp_path).arrays
    assert found[1] == 1 and found[-1] == -(44**2) and abs(found).tolist() == [each["id"] for each in EXAMPLES]


@pytest.mark.parametrize("kind", [Plain, Stateful])
def test_it_resumes_from_its_state_or_by_replay(kind, tmp_path):
    assert resumes_exactly(lambda: noisy(kind()), tmp_path)
    fitted(noisy(data := kind()), fit={"steps": 15}, out=tmp_path / "run")
    assert data.reads == (16 if kind is Stateful else 32)


def test_a_packed_iterable_resumes(tmp_path):
    def make(kind):
        return jaxpar.data.pack(jaxpar.data.map(kind(), lambda x, _: [x["id"] + 1] * (x["id"] % 31 + 5)), 2)

    for kind in (Plain, Stateful):
        assert resumes_exactly(lambda kind=kind: make(kind), tmp_path / kind.__name__, "tokens", (5, 37), 60)


def test_a_mixture_of_iterables_has_its_shares_and_resumes(tmp_path, processes):
    def make(kind):
        return noisy(jaxpar.data.mix([kind(), noisy(Plain()), [{"id": -100}, {"id": -200}]], [4, 3, 1]))

    sources = [Plain(), jaxpar.data.map(Stateful(), lambda x, _: {"id": -1 - x["id"]}), {"id": np.arange(9000, 9005)}]
    ids = np.ravel(first_steps(jaxpar.data.mix(sources, [2, 1, 1]), 25))
    squares = [n * n for n in range(45)] * 3
    assert ids[(ids >= 0) & (ids < 9000)].tolist() == squares[:100] and (-1 - ids[ids < 0]).tolist() == squares[:50]
    assert (np.sort(ids[ids >= 9000].reshape(10, 5)) == np.arange(9000, 9005)).all()

    assert first_steps(make(Plain), 9, workers=processes, devices=3) == first_steps(make(Plain), 9, workers=0)
    assert resumes_exactly(lambda: make(Stateful), tmp_path, stops=(3, 13), steps=16)
    data = Stateful()
    fitted(make(lambda: data), fit={"steps": 17}, out=tmp_path / "run")
    assert data.reads <= 10


def test_an_endless_generator_in_a_mixture_is_read_only_as_far_as_needed():
    numbers = itertools.count()
    first_steps(jaxpar.data.mix([({"id": n} for n in numbers), EXAMPLES], [1, 1]), 3, workers=0)
    assert next(numbers) < 20


def test_one_generator_serves_several_fits_but_only_one_epoch():
    whole, each, generator = fitted(Plain(), fit={"epochs": 1}), trainer(), iter(Plain())
    for steps in (2, 3, 6):
        each.fit(generator, steps=steps)
    assert each.model["w"] == whole.model["w"]
    with pytest.raises(InputError, match="read only once"):
        (each := trainer()).fit(iter(Plain()), epochs=2)
    assert each.step == 6


def test_an_iterable_that_does_not_repeat_is_refused_and_its_run_kept(tmp_path):
    fitted(Plain(), fit={"steps": 2}, out=tmp_path)
    with pytest.raises(InputError, match="other examples after the first 16 of epoch 1"):
        fitted(reversed(EXAMPLES), fit={"steps": 3}, out=tmp_path)
    assert fitted(Plain(), fit={"steps": 3}, out=tmp_path).model["w"] == fitted(Plain(), fit={"steps": 3}).model["w"]


def test_check_takes_mixtures_and_iterables():
    for data in (Plain(), jaxpar.data.mix([EXAMPLES], [1])):
        assert jaxpar.check({"w": np.float32(1)}, lambda model, batch: model["w"] * batch["id"], data, batch_size=8).ok


@pytest.mark.external
@pytest.mark.parametrize("library", ["datasets", "shuffled datasets", "grain", "torch"])
def test_other_libraries_iterables_resume_exactly(library, tmp_path, caplog):
    rows = [{"id": record["id"]} for record in records(0, 45)]

    def make():
        if library == "grain":
            return pytest.importorskip("grain").MapDataset.source(rows).shuffle(3).to_iter_dataset()
        if library == "torch":
            return type("Set", (Plain, pytest.importorskip("torch").utils.data.IterableDataset), {})()
        stream = pytest.importorskip("datasets").Dataset.from_list(rows).to_iterable_dataset(3)
        return stream.shuffle(0, buffer_size=10) if "shuffled" in library else stream

    with caplog.at_level(logging.INFO, "jaxpar"):
        assert resumes_exactly(make, tmp_path)
    assert ("again, to resume" in caplog.text) == (library in ("shuffled datasets", "torch"))
    assert trainer().evaluate(make())["examples"] == 45
