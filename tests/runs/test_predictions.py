import tracemalloc
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpar
from tests.toy import Net, as_list, assert_close, jitter, logits_of, make_data, make_trainer

DATA = make_data()


class Pair(NamedTuple):
    best: jax.Array
    half: jax.Array


def nested(model, batch):
    logits = model(batch["x"])
    return {
        "logits": logits,
        "more": [Pair(logits.argmax(-1), logits.astype(jnp.bfloat16)), (batch["label"] > 0, None)],
    }


def test_a_folder_reads_back_like_the_arrays_in_memory(tmp_path):
    trainer = make_trainer(devices=3, accumulate=2, strategy="pmap")
    backwards = lambda seed, epoch: np.array_split(np.arange(103)[::-1], 9)  # noqa: E731
    in_memory, stored = trainer.predict(DATA, nested), trainer.predict(DATA, nested, out=tmp_path, sampler=backwards)

    in_memory["more"][0] = in_memory["more"][0]._asdict()
    assert_close(stored.arrays, in_memory, atol=1e-6)
    assert_close(jaxpar.load_predictions(tmp_path).arrays, in_memory, atol=1e-6)
    assert isinstance(stored.arrays["logits"], np.memmap) and stored.skipped == []


def test_draws_in_prediction_depend_on_the_example_alone():
    def noisy(model, batch, ctx):
        return batch["x"], jax.vmap(jax.random.uniform)(ctx.keys)

    data = jaxpar.data.map(DATA, jitter)
    small = make_trainer(batch_size=5, devices=3, strategy="pmap").predict(data, noisy)
    assert_close(small, make_trainer().predict(data, noisy), atol=0)
    assert len(set(small[1])) == 103


def test_an_interrupted_job_resumes_with_another_batch_size(tmp_path):
    class Flaky(list):
        broken, reads = 70, 0

        def __getitem__(self, index):
            self.reads += 1
            return 1 / 0 if index == self.broken else super().__getitem__(index)

    data = Flaky(as_list(DATA))
    with pytest.raises(jaxpar.InputError, match="Example 70"):
        make_trainer(batch_size=4).predict(data, logits_of, out=tmp_path)
    with pytest.raises(jaxpar.InputError, match="unfinished"):
        jaxpar.load_predictions(tmp_path)

    data.broken, data.reads = None, 0
    trainer = make_trainer(batch_size=10, devices=3)
    np.testing.assert_allclose(
        trainer.predict(data, logits_of, out=tmp_path).arrays, trainer.model(DATA["x"]), atol=1e-6
    )
    assert data.reads < 60


def test_a_folder_from_other_weights_data_or_outputs_is_refused(tmp_path):
    make_trainer().predict(DATA, logits_of, out=tmp_path)
    changed = make_data()
    changed["x"][77] += 1
    with pytest.raises(jaxpar.InputError, match="other weights"):
        make_trainer(Net(seed=1)).predict(DATA, logits_of, out=tmp_path)
    with pytest.raises(jaxpar.InputError, match="other data"):
        make_trainer().predict(changed, logits_of, out=tmp_path)
    with pytest.raises(jaxpar.InputError, match="other data"):
        make_trainer().predict(jaxpar.data.map(as_list(changed), lambda example, _: example), logits_of, out=tmp_path)
    with pytest.raises(jaxpar.InputError, match="predict function gives"):
        make_trainer().predict(DATA, nested, out=tmp_path)


def test_streaming_holds_only_a_few_batches(tmp_path):
    def wide(model, batch):
        return jnp.repeat(batch["x"], 2000, axis=1)

    trainer, data = make_trainer(), make_data(1000)
    trainer.predict(make_data(1), wide)
    tracemalloc.start()
    stored = trainer.predict(data, wide, out=tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < stored.arrays.nbytes / 10
    assert np.array_equal(stored.arrays[:, ::2000], data["x"])


def test_a_folder_is_refused_once_one_row_of_an_npy_has_changed(tmp_path):
    def predict():
        data = jaxpar.data.shards(tmp_path / "a.npy")
        return make_trainer(batch_size=1000).predict(
            data, lambda _, batch: batch["tokens"].sum(1), out=tmp_path / "out"
        )

    np.save(tmp_path / "a.npy", tokens := np.ones((5000, 64), np.int32))
    assert set(predict().arrays) == set(predict().arrays) == {64}
    tokens[1234, 5] = 7
    np.save(tmp_path / "a.npy", tokens)
    with pytest.raises(jaxpar.InputError, match="example 1234 has changed"):
        predict()


def test_a_folder_is_refused_once_a_file_that_collate_loads_has_changed(tmp_path):
    files = [str(tmp_path / f"{number}.npy") for number in range(20)]
    for file in files:
        np.save(file, np.ones(2, np.float32))

    def predict():
        options = {"collate": lambda names: np.stack(list(map(np.load, names))), "out": tmp_path / "out"}
        return make_trainer(batch_size=4).predict(files, lambda _, batch: batch.sum(1), **options)

    assert set(predict().arrays) == set(predict().arrays) == {2}
    np.save(files[12], np.zeros(2, np.float32))
    with pytest.raises(jaxpar.InputError, match="example 12 has changed"):
        predict()


def test_another_function_with_outputs_of_the_same_shape_is_refused(tmp_path):
    trainer = make_trainer()
    trainer.predict(DATA, logits_of, out=tmp_path)
    with pytest.raises(jaxpar.InputError, match="other values"):
        trainer.predict(DATA, lambda model, batch: jax.nn.softmax(model(batch["x"])), out=tmp_path)
    np.testing.assert_allclose(jaxpar.load_predictions(tmp_path).arrays, trainer.model(DATA["x"]), atol=1e-6)


def test_collated_lazy_data_resumes_in_other_batches_and_keeps_its_rows(tmp_path):
    def predict(batch_size):
        data = jaxpar.data.map(range(12), lambda number, _: np.ones(number + 1, np.float32))
        collate = lambda rows: np.stack([np.pad(row, (0, len(rows[-1]) - len(row))) for row in rows])  # noqa: E731
        trainer = make_trainer(batch_size=batch_size, devices=2)
        return trainer.predict(data, lambda _, batch: batch.sum(1), out=tmp_path, collate=collate).arrays.tolist()

    predict(6)
    # As if killed before the last row. Row 7 is marked, to show whether it is computed again.
    np.load(tmp_path / "status.npy", mmap_mode="r+")[11] = 0
    np.load(tmp_path / "output-0.npy", mmap_mode="r+")[[7, 11]] = -1
    assert predict(4) == predict(3) == [1, 2, 3, 4, 5, 6, 7, -1, 9, 10, 11, 12]
    (tmp_path / "inputs.npy").unlink()
    assert predict(4) == list(range(1, 13))
