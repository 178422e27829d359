"""The same result on any device count, strategy and worker count, and the same as a plain loop."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxpar
from tests.toy import Net, as_list, assert_close, in_order, jitter, logits_of, loss, make_data, make_trainer, plain_loop

TOPOLOGIES = [(strategy, devices) for strategy in ("sharded", "pmap") for devices in (1, 2, 3, 4, 8)]
STRATEGIES = ["sharded", "pmap", "fsdp"]


@functools.cache
def one_device_run():
    trainer = make_trainer()
    history = trainer.fit(jaxpar.data.map(make_data(), jitter), epochs=3)
    return trainer.model, history


@pytest.mark.parametrize(("strategy", "devices"), [*TOPOLOGIES, ("fsdp", 3), ("fsdp", 8)])
@pytest.mark.parametrize("workers", [0, 2])
def test_batch_norm_and_dropout_agree_everywhere(strategy, devices, workers):
    trainer = make_trainer(strategy=strategy, devices=devices, workers=workers)
    history = trainer.fit(jaxpar.data.map(make_data(), jitter), epochs=3)

    model, expected = one_device_run()
    assert_close(trainer.model, model)
    assert_close(history, expected)


@functools.cache
def plain_run():
    return plain_loop(Net(dropout=0), make_data(), in_order(103, 16, epochs=3))


@pytest.mark.parametrize(("strategy", "devices"), TOPOLOGIES)
def test_without_dropout_it_is_the_plain_unpadded_loop(strategy, devices):
    trainer = make_trainer(Net(dropout=0), strategy=strategy, devices=devices)
    trainer.fit(make_data(), epochs=3, shuffle=False)
    assert_close(trainer.model, plain_run())


@pytest.mark.slow
@pytest.mark.gpu
@settings(max_examples=8)
@given(st.integers(1, 30), st.integers(1, 12), st.integers(1, 8), st.sampled_from(STRATEGIES))
@example(1, 1, 8, "pmap")
@example(1, 16, 8, "sharded")
@example(9, 8, 4, "pmap")
def test_any_length_batch_size_and_device_count(length, batch_size, devices, strategy):
    # In float64: batch norm over two nearly equal rows amplifies float32's rounding past any fixed bound.
    data = make_data(length)
    trainer = make_trainer(
        Net(dropout=0), batch_size=batch_size, devices=devices, strategy=strategy, precision="float64"
    )
    history = trainer.fit(data, epochs=2, shuffle=False)

    with jax.enable_x64(True):
        graph, state = nnx.split(Net(dropout=0))
        wide = jax.tree.map(lambda x: x.astype(jnp.float64) if x.dtype == jnp.float32 else x, state)
        assert_close(trainer.model, plain_loop(nnx.merge(graph, wide), data, in_order(length, batch_size, 2)), 1e-7)
    assert [record["examples"] for record in history] == [length, length]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("devices", [1, 2, 4])
def test_the_gradient_has_no_stray_factor_on_any_replica(strategy, devices):
    trainer = make_trainer(
        {"w": 0.0}, optax.sgd(1.0), lambda p, b: p["w"] * b["x"], batch_size=4, devices=devices, strategy=strategy
    )
    trainer.fit({"x": np.array([1, 2, 3, 4], np.float32)}, steps=1)
    assert [float(shard.data) for shard in trainer.state.params["w"].addressable_shards] == [-2.5] * devices


@pytest.mark.parametrize(
    ("strategy", "devices", "accumulate", "batch_size"),
    [("sharded", 1, 1, 2), ("sharded", 1, 2, 2), ("pmap", 2, 1, 2), ("sharded", 2, 3, 3), ("pmap", 2, 3, 3)],
)
def test_tokens_are_weighed_over_the_whole_batch(strategy, devices, accumulate, batch_size):
    x = np.random.default_rng(0).normal(size=(2, 20)).astype(np.float32)
    mask = np.arange(20) < np.array([[2], [20]])

    def token_loss(params, batch):
        return jaxpar.Mean(params["w"] * batch["x"] + jnp.where(batch["mask"], 0, jnp.nan), batch["mask"])

    options = {"strategy": strategy, "devices": devices, "accumulate": accumulate, "batch_size": batch_size}
    trainer = make_trainer({"w": 1.0}, optax.sgd(1.0), token_loss, **options)
    [record] = trainer.fit({"x": x, "mask": mask}, steps=1)

    assert record["loss"] == pytest.approx(x[mask].sum() / 22, abs=1e-6)
    assert float(trainer.model["w"]) == pytest.approx(1 - x[mask].sum() / 22, abs=1e-6)


def without_batch_norm():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(6, 8, rngs=rngs), nnx.Dropout(0.3, rngs=rngs), nnx.Linear(8, 3, rngs=rngs))


def penalised(model, batch):
    return {"fit": loss(model, batch)[0], "l2": jaxpar.Penalty(0.1 * (model.layers[0].kernel[...] ** 2).sum())}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_accumulation_keeps_dropout_and_counts_a_penalty_once(strategy):
    whole = make_trainer(without_batch_norm(), loss=penalised)
    cut = make_trainer(without_batch_norm(), loss=penalised, accumulate=3, devices=4, strategy=strategy)
    assert_close(cut.fit(make_data(35), epochs=2), whole.fit(make_data(35), epochs=2))
    assert_close(cut.model, whole.model)


def test_a_penalty_is_added_with_its_own_value_and_gradient():
    def only_penalty(params, batch):
        return {"data": 0 * batch["x"][:, 0], "l2": jaxpar.Penalty(params["w"] ** 2)}

    trainer = make_trainer({"w": 3.0}, loss=only_penalty, devices=3, strategy="pmap")
    [record] = trainer.fit(make_data(5), steps=1)
    assert (record["loss"], record["l2"], float(trainer.model["w"])) == pytest.approx((9, 9, 3 - 0.6))


@pytest.mark.parametrize("strategy", ["sharded", "pmap"])
def test_batch_norm_sees_one_microbatch_after_another(strategy):
    data = make_data(19)  # The last step has one microbatch of 3 rows, and an empty one.
    trainer = make_trainer(Net(dropout=0), optax.sgd(0.0), accumulate=2, devices=3, strategy=strategy)
    trainer.fit(data, epochs=1, shuffle=False)

    expected = Net(dropout=0)
    for rows in in_order(19, 8):
        expected(data["x"][rows])
    assert_close(trainer.model, expected)


@pytest.mark.parametrize(("strategy", "devices"), [("sharded", 3), ("pmap", 3), ("pmap", 8)])
def test_triplet_mining_over_the_gathered_batch(strategy, devices):
    x, labels = make_data(6)["x"], np.array([1, 1, 1, 2, 2, 3])

    def triplet(params, batch, ctx):
        own = batch["x"] * params["w"]
        others, their_labels, real = ctx.gather((own, batch["label"], ctx.valid))
        assert others.shape == (8, 6)
        distance = ((own[:, None] - others) ** 2).sum(-1)
        same = batch["label"][:, None] == their_labels
        positive = same & real & (ctx.index[:, None] != jnp.arange(8))
        gap = jnp.where(positive, distance, 0).max(1) - jnp.where(~same & real, distance, jnp.inf).min(1)
        return jaxpar.Mean(jnp.maximum(gap + 5, 0), positive.any(1))

    def by_loop(w):
        terms = []
        for a in range(5):  # The sixth has no positive.
            distance = (((x[a] - x) * w) ** 2).sum(-1)
            farthest = max(distance[b] for b in range(6) if b != a and labels[b] == labels[a])
            terms.append(max(farthest - min(distance[labels != labels[a]]) + 5, 0))
        return np.mean(terms)

    trainer = make_trainer({"w": np.ones(6)}, optax.sgd(1.0), triplet, batch_size=8, devices=devices, strategy=strategy)
    [record] = trainer.fit({"x": x, "label": labels}, steps=1)

    gradient = [(by_loop(1 + 1e-5 * step) - by_loop(1 - 1e-5 * step)) / 2e-5 for step in np.eye(6)]
    assert record["loss"] == pytest.approx(by_loop(np.ones(6)), abs=1e-5)
    np.testing.assert_allclose(1 - trainer.model["w"], gradient, atol=1e-4)


def test_a_list_of_examples_trains_like_arrays_and_the_seed_matters():
    models = []
    for data, seed in ((make_data(), 0), (as_list(make_data()), 0), (make_data(), 1)):
        trainer = make_trainer(devices=2, seed=seed)
        trainer.fit(data, epochs=1)
        models.append(trainer.model)
    assert_close(models[0], models[1], atol=0)
    assert np.abs(models[0].head.kernel[...] - models[2].head.kernel[...]).max() > 1e-3


def test_a_hand_written_loop_over_the_steps_is_fit():
    data = jaxpar.data.map(make_data(), jitter)
    trainer = make_trainer(devices=3)
    state = trainer.state
    for epoch in range(2):
        for batch in trainer.batches(data, epoch=epoch):
            state, _ = trainer.train_step(state, batch)
    trainer.state = state
    trainer.fit(data, epochs=3)
    assert_close(trainer.model, one_device_run()[0])

    totals = sum(trainer.eval_step(trainer.state, batch)[1] for batch in trainer.batches(make_data()))
    assert_close(dict(totals), trainer.evaluate(make_data()))


@pytest.mark.parametrize("strategy", ["sharded", "pmap"])
def test_the_compiled_step_has_few_all_reduces_and_gathers_nothing(strategy):
    def with_matrix(model, batch):
        predicted = model(batch["x"]).argmax(-1)
        return loss(model, batch)[0], {"matrix": jaxpar.metrics.confusion_matrix(predicted, batch["label"], 3)}

    trainer = make_trainer(loss=with_matrix, devices=4, strategy=strategy)
    text = trainer.train_step.lower(trainer.state, next(trainer.batches(make_data()))).compile().as_text()
    assert not re.search(r" (all-gather|all-to-all|collective-permute)(-start)?\(", text)
    assert 1 <= len(re.findall(r" all-reduce(-start)?\(", text)) <= 5


def test_fsdp_holds_a_fifth_of_the_replicated_bytes_at_most():
    def bytes_on_a_device(strategy):
        state = make_trainer(Net(width=256), optax.adam(1e-3), devices=8, strategy=strategy).state
        return sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves((state.params, state.opt_state)))

    assert bytes_on_a_device("fsdp") / bytes_on_a_device("sharded") <= 0.2


@pytest.mark.parametrize(("strategy", "devices", "accumulate"), [("sharded", 3, 1), ("pmap", 4, 2)])
def test_a_sampler_can_ask_for_less_padding(strategy, devices, accumulate):
    class Buckets:
        def __call__(self, seed, epoch):
            return np.split(np.arange(26), [3, 19, 21])

        def padded_rows(self, indices):
            return 5 if len(indices) <= 5 else 16

    data, sampler = make_data(26), Buckets()
    options = {"strategy": strategy, "devices": devices, "accumulate": accumulate}
    tight, loose = make_trainer(without_batch_norm(), **options), make_trainer(without_batch_norm())
    assert_close(tight.fit(data, epochs=1, sampler=sampler), loose.fit(data, epochs=1, sampler=sampler.__call__))
    np.testing.assert_allclose(tight.predict(data, logits_of, sampler=sampler), loose.model(data["x"]), atol=1e-5)
    small, large = (6, 18) if devices == 3 else (8, 16)
    assert [len(batch.valid) for batch in tight.batches(data, sampler=sampler)] == [small, large, small, small]
