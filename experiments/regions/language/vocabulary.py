"""Between sentences and tokens: a pretrained GPT-2's tokenizer, or one of its kind learned from the training data."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from experiments.shared.byte_letters import LETTERS
from jaxpar.models import load_tokenizer

_END = "<|endoftext|>"
_UNTIDY = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Vocabulary:
    """With `tidies`, decoding takes out the spaces that transformers' `clean_up_tokenization_spaces` does."""

    def __init__(self, tokenizer: Any, end_token: int, *, tidies: bool = False) -> None:
        self._tokenizer, self.end_token, self._tidies = tokenizer, end_token, tidies

    @classmethod
    def from_merges(cls, merges: Sequence[str]) -> "Vocabulary":
        pairs = [merge.split(" ") for merge in merges]
        pieces = dict.fromkeys([_END, *sorted(LETTERS), *map("".join, pairs)])
        by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
        model = {"type": "BPE", "vocab": {piece: number for number, piece in enumerate(pieces)}, "merges": pairs}
        definition = {"version": "1.0", "pre_tokenizer": by_bytes, "decoder": by_bytes, "model": model}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "tokenizer.json").write_text(json.dumps(definition | {"added_tokens": []}))
            return cls(load_tokenizer(folder), end_token=0)

    def __contains__(self, token: int) -> bool:
        return self._tokenizer.id_to_token(token) is not None

    def to_json(self) -> str:
        """The content of a `tokenizer.json`."""
        return str(self._tokenizer.to_str())

    def __len__(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def encode(self, sentence: str) -> list[int]:
        """With the end token; nothing at all for no sentence."""
        return [*self._tokenizer.encode(sentence, add_special_tokens=False).ids, self.end_token] if sentence else []

    def padded(self, sentences: Sequence[str], longest: int) -> tuple[np.ndarray, np.ndarray]:
        """Tokens, `[sentences, longest]`, and their lengths. A sentence that is cut short gets no end token."""
        tokens, lengths = np.full((len(sentences), longest), self.end_token, np.int32), []
        for row, sentence in zip(tokens, sentences, strict=True):
            encoded = self.encode(sentence)[:longest]
            row[: len(encoded)] = encoded
            lengths.append(len(encoded))
        return tokens, np.array(lengths, np.int32)

    def decode(self, tokens: np.ndarray) -> str:
        text = self._tokenizer.decode(tokens[tokens != self.end_token].tolist())
        for untidy in _UNTIDY if self._tidies else ():
            text = text.replace(untidy, untidy.strip())
        return " ".join(text.split())
