import threading

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxpar
from jaxpar.data._order import Permutation
from jaxpar.parallel._layout import Layout
from tests.toy import as_list, assert_close, logits_of, make_data, make_trainer


def real_rows(trainer, data, field=None, **options):
    batches = trainer.batches(data, **options)
    return [np.asarray(b.data if field is None else b[field])[np.asarray(b.valid)].tolist() for b in batches]


@settings(max_examples=30)
@given(st.integers(1, 200) | st.integers(65_000, 140_000), st.integers(0, 2**32 - 1), st.integers(0, 1000))
def test_the_shuffle_is_a_permutation_that_can_be_entered_anywhere(length, seed, epoch):
    order = Permutation(length, seed, epoch).between(0, length)
    assert np.array_equal(np.sort(order), np.arange(length))
    assert np.array_equal(Permutation(length, seed, epoch).between(length // 2, length), order[length // 2 :])


def test_the_shuffle_is_even_and_needs_no_memory_per_example():
    firsts = np.bincount([Permutation(5, 0, epoch).between(0, 1)[0] for epoch in range(2000)])
    assert firsts.min() > 340
    far = Permutation(10**12, 0, 0).between(10**11, 10**11 + 50_000) / 10**12
    assert np.histogram(far, 10)[0].min() > 4700
    assert abs(np.corrcoef(far[1:], far[:-1])[0, 1]) < 0.02


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 9), st.data())
def test_every_real_row_has_one_slot_in_its_own_microbatch(batch_size, microbatches, devices, data):
    layout, count = Layout(batch_size, microbatches, devices), data.draw(st.integers(1, batch_size))
    rows, valid = layout.fill(count)
    assert rows.max() < count
    for number, (own, real) in enumerate(zip(layout.split(rows), layout.split(valid), strict=True)):
        size = layout.microbatch_size
        assert own[real].tolist() == list(range(count))[number * size : (number + 1) * size]
    assert np.array_equal(layout.join(layout.split(rows)), rows)


def test_shuffle_and_drop_last():
    trainer, data = make_trainer(batch_size=4, devices=3), np.arange(10)
    first, second = (real_rows(trainer, data, epoch=epoch) for epoch in (0, 1))
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(10))
    assert first != second
    assert real_rows(trainer, data, drop_last=True) == first[:2]
    assert real_rows(trainer, data, shuffle=False) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_draws_differ_by_example_and_epoch_but_not_by_workers_or_devices():
    copies = jaxpar.data.map(
        jaxpar.data.map([0.0] * 16, lambda x, rng: x + rng.random()), lambda x, rng: x - rng.random()
    )

    def draws(**options):
        return [real_rows(make_trainer(batch_size=8, **options), copies, epoch=epoch) for epoch in (0, 1)]

    assert len(np.unique(draws(workers=0))) == 32
    assert draws(workers=4, devices=3) == draws(workers=0)


def test_workers_load_side_by_side_and_end_with_the_pass():
    both = threading.Barrier(2, timeout=20)
    data = jaxpar.data.map(np.arange(4), lambda x, rng: x + 0 * both.wait())
    assert real_rows(make_trainer(batch_size=1, workers=2), data, shuffle=False) == [[0], [1], [2], [3]]
    for thread in threading.enumerate():
        if thread.name == "jaxpar-loader":
            thread.join(10)
            assert not thread.is_alive()


def test_a_transform_in_place_leaves_the_arrays_alone():
    data = make_data(4)
    list(make_trainer().batches(jaxpar.data.map(data, lambda example, rng: example["x"].fill(0) or example)))
    assert data["x"].all()


def test_examples_may_hold_lists_tuples_and_text():
    examples = [{"ids": [n, n + 1], "pair": (n, 0.5), "name": f"file {n}"} for n in range(3)]
    [batch] = make_trainer(batch_size=3).batches(examples, shuffle=False)
    assert jax.tree.map(np.shape, batch.data) == {"ids": (3, 2), "pair": ((3,), (3,)), "name": None}


def uneven(seed, epoch):
    order = np.random.default_rng([seed, epoch]).permutation(30)
    return np.split(order, [3, 12, 13, 20, 25] if epoch % 2 else [9, 20])


def test_a_sampler_with_epochs_of_unequal_length_continues_where_it_stopped():
    data = make_data(30)
    whole, pieces = make_trainer(), make_trainer(devices=3, strategy="pmap")
    history = whole.fit(data, epochs=3, sampler=uneven)
    for steps in (2, 3, 7, None):
        pieces.fit(data, epochs=3, steps=steps, sampler=uneven)
    assert [record["step"] for record in history] == [3, 9, 12]
    assert_close(pieces.model, whole.model)
    np.testing.assert_allclose(pieces.predict(data, logits_of, sampler=uneven), whole.model(data["x"]), atol=1e-5)


def test_collate_joins_examples_into_a_few_shapes():
    def pad(examples):
        width = 4 if max(map(len, examples)) <= 4 else 8
        return {"ids": np.array([[*example, *[0] * (width - len(example))] for example in examples])}

    texts = [[n + 1] * length for n, length in enumerate([1, 2, 3, 7, 2])]
    totals = make_trainer(batch_size=2, devices=3).predict(texts, lambda _, batch: batch["ids"].sum(1), collate=pad)
    assert totals.tolist() == [1, 4, 9, 28, 10]
    with pytest.raises(jaxpar.InputError, match=r"\(4,\) in one batch and int32 \(8,\) in another"):
        make_trainer(batch_size=2).predict(texts, lambda _, batch: batch["ids"], collate=pad)


class Files:
    def __init__(self, length, broken):
        self.examples, self.broken = as_list(make_data(length)), broken

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        if index in self.broken:
            raise OSError("truncated")
        return self.examples[index]

    def describe(self, index):
        return f"photos/{index}.jpg"


@pytest.mark.parametrize("workers", [0, 2])
def test_an_unreadable_example_is_named_by_index_and_path(workers):
    with pytest.raises(jaxpar.InputError, match=r"Example 7 \(photos/7.jpg\) can't be read: OSError: truncated"):
        make_trainer(workers=workers).fit(jaxpar.data.map(Files(20, {7}), lambda x, rng: x), epochs=1)


def test_within_the_skip_limit_it_is_masked_like_padding():
    broken = {1, 4, 5, 6, 7}  # The second step has no readable example at all.
    files, kept = Files(10, broken), [[0, 2, 3], [8, 9]]
    model = make_trainer().model
    model.dropout.rate = 0
    trainer = make_trainer(model, batch_size=4, devices=3, tolerance=jaxpar.Tolerance(unreadable_examples=5))
    [record] = trainer.fit(files, epochs=1, shuffle=False)

    reference = make_trainer(model, batch_size=4)
    reference.fit(make_data(10), epochs=1, sampler=lambda seed, epoch: kept)
    assert_close(trainer.model, reference.model)
    assert (record["examples"], record["unreadable"], set(trainer.unreadable)) == (5, 5, broken)
    assert trainer.evaluate(files)["examples"] == 5
    assert (trainer.predict(files, logits_of) == 0).all(1).tolist() == [index in broken for index in range(10)]
    with pytest.raises(jaxpar.InputError, match="6 examples can't be read, more than the skip limit of 5"):
        trainer.evaluate(Files(10, broken | {9}))
