"""The shared transformer's way to cuDNN's kernel. JAX's own attention, which takes the same arguments, stands in."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import softmax

from jaxpar.models import _blocks as blocks

QUERIES, KEYS, VALUES = np.random.default_rng(0).normal(size=(3, 3, 2, 6, 8)).astype(jnp.bfloat16)
SEGMENTS = np.array([[1, 1, 2, 2, 2, 0], [1, 1, 1, 1, 1, 1], [1, 2, 3, 3, 0, 0]])
MASKS = {
    "none": None,
    "padding": (SEGMENTS > 0)[:, None, None],
    "segments": (SEGMENTS[:, :, None] == SEGMENTS[:, None])[:, None],
    "shared": np.tri(6, dtype=bool),
}


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, attention = [], jax.nn.dot_product_attention

    def stand_in(*arrays, mask, is_causal, implementation):
        assert implementation == "cudnn" and (mask is None or mask.shape[2:] == (6, 6))
        calls.append(mask)
        return attention(*arrays, mask=mask, is_causal=is_causal)

    monkeypatch.setattr(blocks, "_has_fused_kernel", lambda: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    return calls


def block():
    return nnx.eval_shape(lambda: blocks.Block(blocks.BlockConfig(16, 2, 4), nnx.Rngs(0)))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_both_ways_equal_numpy(mask, causal, kernel_calls):
    queries, keys, values = (x.astype(np.float64) for x in (QUERIES, KEYS, VALUES))
    sees = (True if mask is None else mask) & (np.tri(6, dtype=bool) | (not causal))
    expected = softmax(np.where(sees, queries @ keys.mT / np.sqrt(8), -np.inf), -1) @ values

    def both(*arrays):
        return blocks._fused_attention(*arrays, mask, causal), block().attend(*arrays, mask, causal=causal)

    for found in jax.jit(both)(QUERIES, KEYS, VALUES):
        np.testing.assert_allclose(found.astype(float), expected, atol=0.03)
    assert len(kernel_calls) == 2


def test_the_kernel_is_left_alone_in_float32_with_one_query_and_with_dropout(kernel_calls):
    jax.eval_shape(block().attend, *(x.astype(np.float32) for x in (QUERIES, KEYS, VALUES)), None)
    jax.eval_shape(block().attend, QUERIES[:, :, :1], KEYS, VALUES, None)

    def with_dropout():
        training = block()
        training.attention_dropout = nnx.Dropout(0.1, rngs=nnx.Rngs(0))
        return training.attend(QUERIES, KEYS, VALUES, None)

    jax.eval_shape(with_dropout)
    assert not kernel_calls
