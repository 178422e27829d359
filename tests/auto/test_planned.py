"""The choices for absent GPUs, by XLA's real compiler. `python -m benchmarks --only choices` has the large models."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxpar
from benchmarks.large_models import LLAMA_3_8B, decoder
from jaxpar.models import Block, BlockConfig
from tests.parallel import models

pytestmark = pytest.mark.compiler


def plan(build=lambda: models.listed(512, 2), width=512, **options):
    options = {"batch_size": 8, "hardware": "h100:8", "precision": "bfloat16"} | options
    return jaxpar.plan(build, optax.adam(1e-3), models.loss, models.rows(1, width), **options)


def test_the_settings_give_the_same_step_without_auto():
    chosen = plan(batch_size=2**16, hardware="h100:2", memory=3e8, remat=False)
    again = plan(batch_size=2**16, hardware="h100:2", **chosen.settings)

    assert chosen.fits and chosen.available == 3e8 and chosen.settings["accumulate"] > 1
    assert again.settings == chosen.settings and again.cost == pytest.approx(chosen.cost)
    assert again.memory_per_device == pytest.approx(chosen.memory_per_device, rel=0.01)


def test_the_host_level_keeps_the_blocks_inputs_off_the_device():
    options = {"batch_size": 2**18, "hardware": "h100:1", "strategy": "sharded", "remat": "layers/*"}
    full, host = (plan(lambda: models.listed(512, 8), remat_level=level, **options) for level in ("full", "host"))

    assert full.on_the_host == 0 and host.on_the_host >= 7 * 2**18 * 512 * 2
    assert full.memory_per_device - host.memory_per_device > host.on_the_host / 2


def test_an_exact_step_holds_less_than_all_weights_with_their_gradients():
    found = plan(lambda: models.listed(4096, 6), 4096, strategy="fsdp", exact=jaxpar.Exact(8), precision="float32")
    assert found.memory["temporaries"] < 1.25 * 8 * found.memory["weights"]


def test_fused_attention_is_counted_where_it_would_run():
    def temporaries(attention_dropout):
        config = BlockConfig(64, 4, 64, dropout=0, attention_dropout=attention_dropout)

        def loss(model, x):
            return jnp.square(model(x, None, causal=True)).mean((1, 2))

        step = lambda: Block(config, nnx.Rngs(0)), optax.sgd(1), loss, np.ones((1, 4096, 64), "f")
        found = jaxpar.plan(*step, batch_size=8, hardware="h100:8", precision="bfloat16")
        assert "all-gather" not in found.collectives
        return found.memory["temporaries"]

    scores = 4 * 4096 * 4096 * 2
    assert temporaries(0) < scores / 4 and temporaries(0.1) > scores


def test_evaluation_and_generation_are_counted_with_the_whole_state():
    small = {"num_hidden_layers": 1, "vocab_size": 256, "hidden_size": 256, "intermediate_size": 256}
    job, prompts = decoder(LLAMA_3_8B | small, 64), [[1, 2, 3]] * 32
    found = job.plan("h100:1", memory=1e8, val=job.data, generate={"prompts": prompts, "max_tokens": 2**14})

    state, cache = found.memory["weights"] + found.memory["optimizer"], 32 * 2**14 * 2 * 64 * 2
    assert state < found.other_steps["evaluation"] < found.memory_per_device < 1e8
    assert cache < found.other_steps["generation"] - state < 4 * cache
    assert not found.fits and "The train step fits, but generation doesn't" in str(found)
