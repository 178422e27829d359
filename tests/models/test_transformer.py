import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import erf, softmax

import jaxpar
from jaxpar.models._blocks import Block, BlockConfig

X = np.random.default_rng(0).normal(size=(2, 5, 6)).astype(np.float32)
CAUSAL = np.tri(5, dtype=bool)


def random_block(**options):
    rng = np.random.default_rng(1)
    shapes = nnx.eval_shape(lambda: Block(BlockConfig(6, 2, 7, **options), nnx.Rngs(0)))
    return jax.tree.map(lambda weight: jnp.asarray(rng.normal(size=weight.shape), jnp.float32), shapes)


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_block_against_numpy(norm_first):
    block = random_block(norm_first=norm_first)

    def dense(layer, x):
        return x @ np.asarray(layer.kernel[...]) + np.asarray(layer.bias[...])

    def attention(x):
        heads = zip(*(np.split(dense(layer, x), 2, -1) for layer in (block.query, block.key, block.value)), strict=True)
        mixed = [softmax(np.where(CAUSAL, q @ k.mT / np.sqrt(3), -np.inf), -1) @ v for q, k, v in heads]
        return dense(block.output, np.concatenate(mixed, -1))

    def feed_forward(x):
        hidden = dense(block.expand, x)
        return dense(block.contract, hidden * (1 + erf(hidden / np.sqrt(2))) / 2)

    def norm(layer, x):
        standard = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return standard * np.asarray(layer.scale[...]) + np.asarray(layer.bias[...])

    x = X.astype(np.float64)
    for part, layer in ((attention, block.attention_norm), (feed_forward, block.feed_forward_norm)):
        x = x + part(norm(layer, x)) if norm_first else norm(layer, x + part(x))

    np.testing.assert_allclose(jax.jit(Block.__call__)(block, X, CAUSAL), x, atol=1e-4)


def test_one_position_against_stored_keys_equals_the_whole_pass():
    @jax.jit
    def both(block):
        _, keys, values = block.project(X)
        query, _, _ = block.project(X[:, 2:3])
        return block.finish(X[:, 2:3], block.attend(query, keys, values, CAUSAL[2])), block(X, CAUSAL)[:, 2:3]

    np.testing.assert_allclose(*both(random_block(norm_first=True)), atol=1e-4)


def test_layers_follow_the_trainers_precision():
    def output(block, x):
        out = block(x, CAUSAL)
        assert out.dtype == jnp.bfloat16
        return out.astype(jnp.float32)

    block = random_block()
    trainer = jaxpar.Trainer(
        block, jaxpar.optim.optimizer("sgd", 1), output, batch_size=2, devices=1, precision="bfloat16"
    )
    np.testing.assert_allclose(trainer.predict(list(X), output), jax.jit(Block.__call__)(block, X, CAUSAL), atol=0.3)
