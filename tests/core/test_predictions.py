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
    assert data.reads < 50


def test_a_folder_from_other_weights_data_or_outputs_is_refused(tmp_path):
    make_trainer().predict(DATA, logits_of, out=tmp_path)
    changed = make_data()
    changed["x"][77] += 1
    with pytest.raises(jaxpar.InputError, match="other weights"):
        make_trainer(Net(seed=1)).predict(DATA, logits_of, out=tmp_path)
    with pytest.raises(jaxpar.InputError, match="other data"):
        make_trainer().predict(changed, logits_of, out=tmp_path)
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
