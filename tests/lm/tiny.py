"""Small random decoders in transformers' folders, made with no PyTorch, and a tokenizer of bytes."""

import json

import jax
import numpy as np
from flax import nnx

from experiments.shared.byte_letters import LETTERS
from jaxpar import models

SPECIAL = ["<s>", "<|im_start|>", "<|im_end|>"]
START, IM_START, IM_END = range(256, 259)
SIZES = {"vocab_size": 260, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "eos_token_id": IM_END}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def decoder(family="llama", seed=0, **settings):
    config = models.DecoderConfig.read({"model_type": family} | SIZES | settings)
    rng = np.random.default_rng(seed)
    shapes = nnx.eval_shape(lambda: models.Decoder(config, nnx.Rngs(0)))
    centre = 0 if family.startswith("gemma") else 1
    return jax.tree.map(lambda x: rng.normal(centre * (x.ndim == 1), 0.3, x.shape).astype(x.dtype), shapes)


def write_tokenizer(folder, template=CHATML):
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": x, "special": True, **flags} for n, x in enumerate(SPECIAL, 256)],
        "pre_tokenizer": by_bytes,
        "decoder": by_bytes,
        "model": {"type": "BPE", "vocab": {x: n for n, x in enumerate([*LETTERS, *SPECIAL])}, "merges": []},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "<|im_end|>"}
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    return folder


def folder_of(folder, family="llama", **settings):
    models.save(decoder(family, **settings), folder)
    return write_tokenizer(folder)


def with_random_adapters(model, seed=0):
    rng = np.random.default_rng(seed)
    for _, matrix in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam)):
        matrix.set_value(rng.normal(0, 0.2, matrix.shape).astype(np.float32))
    return model
