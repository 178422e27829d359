from collections import Counter

import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpar
from jaxpar.data import IdentitySampler


@given(st.lists(st.integers(1, 13), min_size=3, max_size=9), st.integers(1, 3), st.integers(1, 4), st.integers(0, 99))
def test_an_epoch_is_groups_of_distinct_identities_until_too_few_are_left(counts, identities, size, seed):
    labels = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(counts)), counts))

    steps = IdentitySampler(labels, identities=identities, per_identity=size)(seed, 0)

    groups = labels[steps].reshape(len(steps), identities, size)
    assert (groups == groups[..., :1]).all()
    assert all(len(set(step)) == identities for step in groups[..., 0].tolist())
    taken = Counter(groups[..., 0].ravel().tolist())
    for identity, count in enumerate(counts):
        used = set(steps[labels[steps] == identity].tolist())
        assert len(used) == min(taken[identity] * size, count)  # Only an identity with too few repeats examples.
    left = [max(count // size, 1) - taken[identity] for identity, count in enumerate(counts)]
    assert min(left) >= 0 and np.count_nonzero(left) < identities


def test_steps_depend_on_the_seed_and_the_epoch_alone():
    labels = np.repeat(list("abcdefgh"), 5)
    sampler, other = (IdentitySampler(labels, identities=2, per_identity=2) for _ in range(2))
    other(0, 0)

    np.testing.assert_array_equal(sampler(3, 1), other(3, 1))
    assert len({sampler(seed, epoch).tobytes() for seed in range(3) for epoch in range(3)}) == 9


def test_no_example_or_identity_is_favoured():
    sampler = IdentitySampler(np.repeat(np.arange(5), 3), identities=2, per_identity=2)

    visits = np.bincount(np.concatenate([sampler(0, epoch).ravel() for epoch in range(1500)]))

    np.testing.assert_allclose(visits / 1500, 4 / 5 * 2 / 3, atol=0.05)


@pytest.mark.parametrize("devices", [1, 4])
def test_the_devices_get_the_samplers_rows(devices):
    sampler = IdentitySampler(np.arange(20) % 5, identities=3, per_identity=2)
    model = {"weight": np.zeros(1, np.float32)}
    trainer = jaxpar.Trainer(
        model, optax.identity(), lambda *_: 0, batch_size=sampler.batch_size, devices=devices, seed=7
    )

    batches = list(trainer.batches({"row": np.arange(20)}, sampler=sampler, epoch=2))

    rows = [np.asarray(batch.data["row"])[np.asarray(batch.valid)] for batch in batches]
    np.testing.assert_array_equal(rows, sampler(7, 2))


@pytest.mark.parametrize(
    ("labels", "size", "message"),
    [([0, 0, 1], 2, "needs 3 different identities, but the data has 2"), ([[0, 1, 2]], 2, "shape"), ([0], 0, "per_")],
)
def test_impossible_batches_are_refused(labels, size, message):
    with pytest.raises(jaxpar.InputError, match=message):
        IdentitySampler(labels, identities=3, per_identity=size)
