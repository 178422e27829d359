"""The shared transformer's way to cuDNN's kernel, through JAX's own code for it."""

import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import softmax

import jaxpar
from jaxpar.backend import flops_of
from jaxpar.models import _blocks as blocks
from tests.models import cudnn
from tests.parallel.models import assert_same_weights, trainer_for, weights_of

QUERIES, KEYS, VALUES, WEIGHTS = np.random.default_rng(0).normal(size=(4, 3, 2, 6, 8)).astype(jnp.bfloat16)
SEGMENTS = np.array([[1, 1, 2, 2, 2, 0], [1, 1, 1, 1, 1, 1], [1, 2, 3, 3, 0, 0]])
MASKS = {
    "none": None,
    "padding": (SEGMENTS > 0)[:, None, None],
    "segments": (SEGMENTS[:, :, None] == SEGMENTS[:, None])[:, None],
    "shared": np.tri(6, dtype=bool),
}


@pytest.fixture
def kernels(monkeypatch):
    return cudnn.stand_in(monkeypatch)


def block():
    return nnx.eval_shape(lambda: blocks.Block(blocks.BlockConfig(16, 2, 4), nnx.Rngs(0)))


def by_numpy(queries, keys, values, mask, causal=False):
    """The result, and the gradients of its sum under WEIGHTS."""
    queries, keys, values, weights = (x.astype(np.float64) for x in (queries, keys, values, WEIGHTS))
    sees = (True if mask is None else mask) & (np.tri(6, dtype=bool) | (not causal))
    shares = softmax(np.where(sees, queries @ keys.mT / np.sqrt(8), -np.inf), -1)
    of_shares = weights @ values.mT
    of_scores = shares * (of_shares - (shares * of_shares).sum(-1, keepdims=True)) / np.sqrt(8)
    return np.array([shares @ values, of_scores @ keys, of_scores.mT @ queries, shares.mT @ weights])


def with_gradients(attend):
    def fn(queries, keys, values, mask):
        result, pullback = jax.vjp(lambda *arrays: attend(*arrays, mask), queries, keys, values)
        return jnp.stack([result, *pullback(jnp.broadcast_to(WEIGHTS, result.shape))]).astype(jnp.float32)

    return fn


@pytest.mark.parametrize(("mask", "causal"), [*((name, False) for name in MASKS), ("none", True), ("segments", True)])
def test_both_ways_equal_numpy(mask, causal, kernels):
    arrays = QUERIES, KEYS, VALUES, MASKS[mask]
    for way in (block().attend, blocks.plain_attention):
        found = jax.jit(with_gradients(lambda *arrays, way=way: way(*arrays, causal=causal)))(*arrays)
        np.testing.assert_allclose(found, by_numpy(*arrays, causal), atol=0.05)
    assert set(kernels) == {"forward", "backward"}


@pytest.mark.parametrize("axes", [(0, 0, 0, 0), (0, 0, 0, None), (1, None, None, 0)], ids=str)
def test_masked_attention_under_vmap(axes, kernels):
    """Under `jit`, so that the mapped axis comes only after the kernel was chosen."""
    first = QUERIES, KEYS, VALUES, MASKS["segments"]
    second = [x if axis is None else x[::-1] for x, axis in zip(first, axes, strict=True)]
    stacked = [x if axis is None else np.stack([x, y], axis) for x, y, axis in zip(first, second, axes, strict=True)]
    expected, attend = np.array([by_numpy(*first), by_numpy(*second)]), jax.jit(block().attend)

    np.testing.assert_allclose(jax.jit(jax.vmap(with_gradients(attend), axes))(*stacked), expected, atol=0.05)
    np.testing.assert_allclose(jax.jit(jax.vmap(attend, axes))(*stacked).astype(float), expected[:, 0], atol=0.05)
    if axes[0] == 0:
        found = jax.jit(with_gradients(jax.vmap(attend, axes)))(*stacked)
        np.testing.assert_allclose(found.swapaxes(0, 1), expected, atol=0.05)


def test_a_backward_pass_alone_under_vmap(kernels):
    arrays = QUERIES, KEYS, VALUES, MASKS["padding"]

    @jax.jit
    def gradients(of_results):
        return jnp.stack(jax.vmap(jax.vjp(lambda *x: block().attend(*x, arrays[3]), *arrays[:3])[1])(of_results), 1)

    expected = by_numpy(*arrays)[1:]
    np.testing.assert_allclose(gradients(np.stack([WEIGHTS, -WEIGHTS])).astype(float), [expected, -expected], atol=0.05)


def test_a_gpu_gets_each_kernel_once_and_no_other_product(monkeypatch):
    cudnn.pretend_present(monkeypatch)
    traced = jax.jit(with_gradients(block().attend)).trace(QUERIES, KEYS, VALUES, MASKS["padding"])
    texts = {name: traced.lower(lowering_platforms=(name,)).as_text() for name in ("cuda", "tpu")}

    assert len(re.findall(r"custom_call @(CustomSPMDPartitioning|__cudnn)", texts["cuda"])) == 2
    assert "dot_general" not in texts["cuda"] and "custom_call" not in texts["tpu"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "sharded"},
        {"strategy": "pmap", "accumulate": 2},
        {"strategy": "fsdp", "remat": "layers/*"},
        {"exact": jaxpar.Exact(4)},
    ],
    ids=str,
)
def test_a_trainer_gets_the_same_weights_by_the_kernel(options, monkeypatch):
    x = np.random.default_rng(0).normal(size=(13, 6, 16)).astype(np.float32)
    data = {"x": x, "mask": np.arange(6) <= np.arange(13)[:, None] % 6}

    def trained(**options):
        def loss(model, batch):
            y = model(batch["x"], batch["mask"][:, None, None])
            return jnp.square(y - batch["x"][:, ::-1]).mean((1, 2))

        config = blocks.BlockConfig(16, 2, 4, norm_first=True, dropout=0, attention_dropout=0)
        model = nnx.Sequential(blocks.Block(config, nnx.Rngs(0)))
        nnx.update(model, jax.tree.map(lambda x: 10 * x if x.ndim == 2 else x, nnx.state(model)))
        trainer = trainer_for(model, loss=loss, batch_size=8, precision="bfloat16", **options)
        trainer.fit(data, epochs=1)
        assert flops_of(trainer.train_step.trace(trainer.state, next(trainer.batches(data))).jaxpr)  # For the log.
        return weights_of(trainer)

    expected = trained(devices=1)
    kernels = cudnn.stand_in(monkeypatch)
    assert_same_weights(trained(devices=4, **options), expected, atol=3e-4)
    assert set(kernels) == {"forward", "backward"}


def test_the_kernel_is_left_alone_in_float32_with_one_query_and_with_dropout(monkeypatch):
    cudnn.pretend_present(monkeypatch)

    def with_dropout(*arrays):
        training = block()
        training.attention_dropout = nnx.Dropout(0.1, rngs=nnx.Rngs(0))
        return training.attend(*arrays)

    def is_fused(attend, *arrays):
        return "dot_product_attention_fwd" in str(jax.make_jaxpr(attend)(*arrays, None))

    assert is_fused(block().attend, QUERIES, KEYS, VALUES)
    assert not is_fused(block().attend, *(x.astype(np.float32) for x in (QUERIES, KEYS, VALUES)))
    assert not is_fused(block().attend, QUERIES[:, :, :1], KEYS, VALUES)
    assert not is_fused(with_dropout, QUERIES, KEYS, VALUES)


@pytest.mark.parametrize(
    ("version", "capability", "expected"),
    [("PJRT C API\ncuda 13000", "9.0", True), ("cuda 12090", "7.5", False), ("rocm 70000", "gfx942", False)],
)
def test_which_gpus_have_the_kernel(version, capability, expected, monkeypatch):
    gpu = SimpleNamespace(platform="gpu", client=SimpleNamespace(platform_version=version))
    gpu.compute_capability = capability
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    assert blocks.has_fused_kernel() == expected
    monkeypatch.setenv("JAXPAR_TUNING", "off")
    assert not blocks.has_fused_kernel()
