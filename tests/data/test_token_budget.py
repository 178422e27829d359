import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxpar
from jaxpar.data import TokenBudgetSampler

WORDS = 7


def lengths_by_step(lengths, **options):
    sampler = TokenBudgetSampler(lengths, **{"buckets": sorted(set(lengths)), "shuffle": False, **options})
    return [[lengths[index] for index in step] for step in sampler(0, 0)]


def test_a_batch_closes_before_its_padded_size_would_pass_the_budget():
    assert lengths_by_step([8, 3, 2, 5, 3], max_tokens=10) == [[2, 3, 3], [5], [8]]


def test_pools_are_sorted_up_and_down_in_turn():
    assert lengths_by_step([5, 2, 8, 3, 9, 4], max_tokens=100, pool=3) == [[2, 5, 8], [9, 4, 3]]


def test_examples_outside_the_limits_are_left_out_and_counted(caplog):
    sampler = TokenBudgetSampler([1, 4, 90, 3, 6], max_tokens=12, min_length=3, max_length=6)

    assert sorted(np.concatenate(sampler(0, 0))) == [1, 3, 4]
    assert sampler.left_out.tolist() == [0, 2]
    assert "leave out 2 of 5" in caplog.text


@settings(max_examples=150)
@given(
    lengths=st.lists(st.integers(0, 30), min_size=1, max_size=120),
    max_tokens=st.integers(30, 200),
    max_rows=st.none() | st.integers(1, 20),
    buckets=st.integers(1, 6),
    row_multiple=st.integers(1, 5),
    pool=st.none() | st.integers(1, 50),
)
def test_each_example_comes_once_in_a_shape_within_the_budget(lengths, **options):
    sampler = TokenBudgetSampler(lengths, **options)
    steps = sampler(3, 1)

    assert sorted(np.concatenate(steps)) == list(range(len(lengths)))
    assert len(sampler.shapes) <= options["buckets"]
    computed = 0
    for step in steps:
        longest = max(lengths[index] for index in step)
        rows, length = sampler.padded_rows(step), sampler.padded_length(longest)
        assert (rows, length) in sampler.shapes and longest <= length and rows * length <= options["max_tokens"]
        assert 0 < len(step) <= rows <= sampler.batch_size <= (options["max_rows"] or len(lengths))
        computed += rows * length
    assert sampler.padding(3, 1) == pytest.approx(1 - sum(lengths) / computed)


@settings(max_examples=30)
@given(st.lists(st.integers(1, 12), min_size=8, max_size=40))
def test_no_other_buckets_pad_less(lengths):
    def padded(buckets):
        return sum(min(bucket for bucket in buckets if bucket >= length) for length in lengths)

    chosen = [length for _, length in TokenBudgetSampler(lengths, max_tokens=12, max_rows=1, buckets=3).shapes]

    assert padded(chosen) == min(padded((*two, max(lengths))) for two in itertools.combinations(range(1, 13), 2))


def test_rows_are_a_multiple_where_that_many_fit():
    sampler = TokenBudgetSampler([3] * 40 + [30], max_tokens=100, buckets=[3, 30], row_multiple=8)
    assert sampler.shapes == [(32, 3), (3, 30)]


def test_thousands_of_different_lengths_get_their_buckets():
    sampler = TokenBudgetSampler(np.arange(1, 20_001), max_tokens=100_000, buckets=4)
    np.testing.assert_allclose([length for _, length in sampler.shapes], [5000, 10_000, 15_000, 20_000], rtol=0.01)


def test_the_order_depends_on_seed_and_epoch_alone():
    lengths = np.random.default_rng(0).integers(1, 30, 300)
    sampler = TokenBudgetSampler(lengths, max_tokens=90, pool=100)

    def order(sampler, *key):
        return [step.tolist() for step in sampler(*key)]

    first, second = order(sampler, 0, 0), order(sampler, 0, 1)
    assert second == order(TokenBudgetSampler(lengths, max_tokens=90, pool=100), 0, 1) != order(sampler, 1, 1)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 3
    longest = [lengths[step].max() for step in first]
    assert np.mean(np.abs(np.diff(longest))) > 5, "the batches aren't shuffled"


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([3, 11], {}, "Example 1 has 11 tokens, more than max_tokens=10"),
        ([3, 9], {"buckets": [4, 8]}, "more than any of buckets"),
        ([3, 9], {"buckets": [9, 16]}, "A bucket of 16"),
        ([3, 9], {"buckets": 0}, "buckets must be"),
        ([3, 9], {"min_length": 10}, "leave no example"),
        ([3, 9], {"min_length": 5, "max_length": 4}, "max_length must be"),
        ([3, 9], {"pool": 0}, "pool must be"),
        ([], {}, "one length per example"),
        ([1.5], {}, "one length per example"),
        ([-1], {}, "one length per example"),
    ],
)
def test_refusals(lengths, options, message):
    with pytest.raises(jaxpar.InputError, match=message):
        TokenBudgetSampler(lengths, max_tokens=10, **options)


class Bigrams:
    """A language model that is one table of next-word scores, with a loss per token."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.sentences = [rng.integers(0, WORDS, length) for length in rng.integers(2, 13, 23)]
        self.sampler = TokenBudgetSampler(list(map(len, self.sentences)), max_tokens=36, buckets=[5, 12])
        self.options = {"sampler": self.sampler, "collate": self.collate}
        self.shapes = []

    def collate(self, sentences):
        length = self.sampler.padded_length(max(map(len, sentences)))
        return np.stack([np.pad(sentence, (0, length - len(sentence)), constant_values=-1) for sentence in sentences])

    def loss(self, model, words):
        self.shapes.append(words.shape)
        per_token = optax.softmax_cross_entropy_with_integer_labels(model["table"][words[:, :-1]], words[:, 1:] % WORDS)
        return jaxpar.Mean(per_token, words[:, 1:] >= 0)

    def trainer(self, **options):
        model = {"table": jnp.zeros((WORDS, WORDS))}
        return jaxpar.Trainer(model, optax.sgd(1.0), self.loss, batch_size=self.sampler.batch_size, **options)

    def table_by_hand(self):
        table = np.zeros((WORDS, WORDS))
        for step in self.sampler(0, 0):
            bigrams = [bigram for index in step for bigram in itertools.pairwise(self.sentences[index])]
            probabilities = np.exp(table) / np.exp(table).sum(1, keepdims=True)
            for word, following in bigrams:
                table[word] -= (probabilities[word] - np.eye(WORDS)[following]) / len(bigrams)
        return table


@pytest.mark.parametrize(
    ("devices", "accumulate", "strategy"),
    [(1, 1, "sharded"), (4, 1, "sharded"), (1, 2, "sharded"), (4, 2, "sharded"), (4, 4, "pmap")],
)
def test_a_token_weighted_loss_gives_one_update_on_any_topology(devices, accumulate, strategy):
    task = Bigrams()
    trainer = task.trainer(devices=devices, accumulate=accumulate, strategy=strategy)

    trainer.fit(task.sentences, epochs=1, **task.options)

    np.testing.assert_allclose(trainer.model["table"], task.table_by_hand(), atol=1e-6)


def test_a_resumed_run_is_exact_and_steps_have_only_the_buckets_shapes(tmp_path):
    task = Bigrams()
    whole = task.trainer(devices=1)
    whole.fit(task.sentences, epochs=3, **task.options)
    assert {shape for shape in task.shapes if shape[0] not in (2, 613)} == {(7, 5), (3, 12)}  # Apart from the survey's.

    task.trainer(devices=1, out=tmp_path).fit(task.sentences, steps=len(task.sampler(0, 0)) + 2, **task.options)
    resumed = task.trainer(devices=1, out=tmp_path, workers=2)
    resumed.fit(task.sentences, epochs=3, **task.options)

    np.testing.assert_array_equal(resumed.model["table"], whole.model["table"])


def test_predict_keeps_the_input_order():
    task = Bigrams()
    sums = task.trainer(devices=3).predict(task.sentences, lambda _, words: jax.nn.relu(words).sum(1), **task.options)
    assert sums.tolist() == [sentence.sum() for sentence in task.sentences]
