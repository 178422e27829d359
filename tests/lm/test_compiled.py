"""What XLA's GPU compiler makes of a decoder, with no GPU and no weights."""

import numpy as np
import optax
import pytest
from flax import nnx

import jaxpar
from benchmarks.context import lora_plan
from benchmarks.large_models import LLAMA_3_8B
from jaxpar import lm, models

pytestmark = pytest.mark.compiler


def test_twice_the_length_takes_at_most_2_1_times_the_activations():
    shorter, longer = (lora_plan(length, num_hidden_layers=1).memory["temporaries"] for length in (2**16, 2**17))
    assert 1.5 < longer / shorter <= 2.1


def test_a_recomputed_layer_with_adapters_keeps_one_array():
    fewer, more = (lora_plan(8192, num_hidden_layers=count).memory["temporaries"] for count in (2, 4))
    assert (more - fewer) / 2 < 1.5 * 8192 * LLAMA_3_8B["hidden_size"] * 2


def test_weights_and_the_cache_stay_split_while_a_model_generates():
    config = models.DecoderConfig.read(LLAMA_3_8B | {"num_hidden_layers": 8, "vocab_size": 4096})

    def build():
        return nnx.Dict(decoder=models.Decoder(config, nnx.Rngs(0)), scale=nnx.Param(np.float32(1)))

    def loss(model, batch):
        texts = lm.Search((1,), 512)(model.decoder, lm.Starts.after(model.decoder, batch["tokens"], batch["length"]))
        return model.scale * texts.lengths

    data = {"tokens": np.zeros((128, 16), np.int32), "length": np.ones(128, np.int32)}
    options = {"batch_size": 128, "strategy": "fsdp", "precision": "bfloat16", "trainable": "scale"}
    memory = jaxpar.plan(build, optax.sgd(1), loss, data, hardware="h100:8", **options).memory
    whole_weights, whole_cache = 8 * memory["frozen weights"], 128 * 528 * 8 * 2 * 1024 * 2
    assert memory["temporaries"] < 0.75 * whole_weights + whole_cache / 8, memory  # Gathers overlap with the layers.
