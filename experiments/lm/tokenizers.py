"""The tokenizer files of a model that was trained from scratch, as transformers reads them."""

import json
from pathlib import Path
from typing import Any

from experiments.shared.byte_letters import LETTERS
from jaxpar.models import Gpt2Config

BYTES = 256  # With no tokenizer, each is a token, and the next number ends a document.
_END = "<|endoftext|>"


def write_tokenizer(tokenizer: Any, config: Gpt2Config, folder: Path) -> None:
    """`tokenizer` is None for bytes."""
    definition = json.loads(tokenizer.to_str()) if tokenizer else _for_bytes()
    definition["post_processor"] = None  # Training added no marks, whatever the tokenizer's own model wants.
    end = tokenizer.id_to_token(config.end_token) if tokenizer else _END
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": end, "eos_token": end}
    settings |= {"model_max_length": config.positions, "model_input_names": ["input_ids", "attention_mask"]}
    for name, content in (("tokenizer.json", definition), ("tokenizer_config.json", settings)):
        (folder / name).write_text(json.dumps(content))


def _for_bytes() -> dict[str, Any]:
    """Byte-level BPE with no merges."""
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": BYTES, "content": _END, "special": True, **flags}],
        "pre_tokenizer": by_bytes,
        "decoder": by_bytes,
        "model": {"type": "BPE", "vocab": {token: n for n, token in enumerate([*LETTERS, _END])}, "merges": []},
    }
