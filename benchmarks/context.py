"""The memory of a LoRA step of Llama-3-8B on one packed row, by its length, compiled for an H100. Nothing is run."""

from typing import Any

import numpy as np
import optax
from flax import nnx

import jaxpar
from benchmarks.timing import Figures

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_theta": 500000.0,
    "dtype": "bfloat16",
}
LENGTHS = [2**power for power in range(12, 18)]


def lora_plan(length: int, **changes: Any) -> jaxpar.Plan:
    def build() -> jaxpar.models.Decoder:
        model = jaxpar.models.Decoder(jaxpar.models.DecoderConfig.read(LLAMA_3_8B | changes), nnx.Rngs(0))
        jaxpar.lm.lora(model, 16)
        return model

    def loss(model: jaxpar.models.Decoder, batch: Any) -> jaxpar.Mean:
        return jaxpar.Mean(jaxpar.lm.token_losses(model, **batch), batch["positions"] > 0)

    rows = jaxpar.data.pack([np.ones(length // 2, np.int32)] * 2, length)
    options: dict[str, Any] = {
        "batch_size": 1,
        "precision": "bfloat16",
        "remat": "blocks/*",
        "trainable": nnx.LoRAParam,
    }
    return jaxpar.plan(build, optax.adamw(1e-4), loss, rows, hardware="h100:1", **options)


def run(_: int) -> list[Figures]:
    sizes = {f"{length:,} tokens": lora_plan(length).memory["temporaries"] / 1e9 for length in LENGTHS}
    return [Figures("Llama-3-8B with LoRA on an H100, compiled GB of activations", sizes)]
