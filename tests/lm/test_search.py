"""The compiled search against a plain Python one that has no cache, no slots and no masks."""

import functools

import jax
import numpy as np
import pytest

from jaxpar.lm import Search, Starts
from jaxpar.lm._choices import top_k
from jaxpar.models import Gpt2Config, Prefix
from tests.experiments.regions.tiny import random_gpt2

END, ROWS, MAX_TOKENS = 0, 14, 19
CONFIG = Gpt2Config(vocabulary=12, end_token=END, positions=32, layers=2, width=8, heads=2, feed_forward=8)


@pytest.fixture(scope="module")
def model():
    return random_gpt2(CONFIG)


@pytest.fixture(scope="module")
def prefix():
    keys, values = np.random.default_rng(1).normal(0, 3, (2, 2, ROWS, 2, 1, 4)).astype(np.float32)
    return Prefix(list(keys), list(values), np.ones((ROWS, 1), bool))


@jax.jit
def log_probabilities(model, tokens, prefix):
    return jax.nn.log_softmax(model(tokens, prefix))


def plain_search(model, prefix, row, beams, limit=MAX_TOKENS, counts_start=False):
    """The sentence, and the steps that finding it took."""
    own = jax.tree.map(lambda array: array[row : row + 1], prefix)
    live, finished = [(0.0, [])], []
    for length in range(1, limit + 1):
        candidates = []
        for score, tokens in live:
            padded = np.array([[END, *tokens] + [END] * (MAX_TOKENS - length)])
            following = np.asarray(log_probabilities(model, padded, own))[0, length - 1]
            candidates += [(score + float(value), [*tokens, token]) for token, value in enumerate(following)]
        candidates.sort(key=lambda candidate: -candidate[0])
        finished += [(s / length, t) for s, t in candidates[:beams] if t[-1] == END]
        live = [(score, tokens) for score, tokens in candidates if tokens[-1] != END][:beams]
        if len(finished) >= beams:
            break
    if length == limit and not (counts_start and len(finished) >= beams):
        finished += [(score / (limit + counts_start), tokens) for score, tokens in live]
    return max(finished)[1], length


@functools.cache
def compiled(beams, slots):
    return jax.jit(Search((END,), MAX_TOKENS, beams, slots=slots))


def search(model, prefix, wanted, beams, slots):
    zeros = np.zeros(ROWS, np.int32)
    found = jax.device_get(compiled(beams, slots)(model, Starts(prefix, zeros + END, zeros, wanted)))
    assert all((tokens[length:] == END).all() for tokens, length in zip(found.tokens, found.lengths, strict=True))
    return [tokens[:length].tolist() for tokens, length in zip(found.tokens, found.lengths, strict=True)], found.work


@pytest.mark.parametrize(("beams", "slots"), [(1, 3), (4, 4), (4, None)])
def test_sentences_equal_those_of_a_plain_search(model, prefix, beams, slots):
    wanted = np.arange(ROWS) % 5 != 1
    expected = [plain_search(model, prefix, row, beams)[0] if wanted[row] else [] for row in range(ROWS)]

    assert search(model, prefix, wanted, beams, slots)[0] == expected
    lengths = set(map(len, expected))
    assert len(lengths) > 3 and MAX_TOKENS in lengths  # Or refilling and the later pages would go untested.


def test_counting_the_start_token_favours_sentences_that_are_cut_off(model, prefix):
    zeros, limit = np.zeros(ROWS, np.int32), 4
    starts = Starts(prefix, zeros + END, zeros, np.ones(ROWS, bool))
    usual, expected = ([plain_search(model, prefix, row, 4, limit, old)[0] for row in range(ROWS)] for old in (0, 1))

    found = jax.device_get(jax.jit(Search((END,), limit, 4, slots=2, counts_start=True))(model, starts))

    assert [tokens[:n].tolist() for tokens, n in zip(found.tokens, found.lengths, strict=True)] == expected != usual


def test_work_follows_the_unfinished_sentences(model, prefix):
    steps = np.array([plain_search(model, prefix, row, 4)[1] for row in range(ROWS)])

    assert search(model, prefix, np.zeros(ROWS, bool), 4, 4) == ([[]] * ROWS, 0)
    assert search(model, prefix, np.arange(ROWS) == 5, 4, 4)[1] == 2 * steps[5]  # On the fewest slots.
    assert steps.sum() <= search(model, prefix, np.ones(ROWS, bool), 4, 4)[1] <= steps.sum() + MAX_TOKENS


def test_top_k_by_groups_is_exact_with_ties_and_a_ragged_end():
    values = np.random.default_rng(0).integers(0, 900, (3, 2, 3001)).astype(np.float32)
    values[0, 0, -1] = values[1, 1, 130:140] = 1000

    top, places = jax.jit(top_k, static_argnums=1)(values, 8)

    np.testing.assert_array_equal(places, np.argsort(-values, stable=True)[..., :8])
    np.testing.assert_array_equal(top, -np.sort(-values)[..., :8])
