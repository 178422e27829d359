"""Between sentences and tokens: a pretrained GPT-2's tokenizer, or one of its kind learned from the training data."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from experiments.shared.extras import require

MOST_TOKENS = 8192
_END = "<|endoftext|>"
_UNTIDY = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


def learn_merges(sentences: Iterable[str]) -> list[str]:
    """Byte-level BPE's merges, each as two pieces with a space between. They are all that a run has to keep."""
    tokenizer = _tokenizers().ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(sentences, vocab_size=MOST_TOKENS, min_frequency=2, show_progress=False)
    return [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]


class Vocabulary:
    """With `tidies`, decoding takes out the spaces that transformers' `clean_up_tokenization_spaces` does."""

    def __init__(self, tokenizer: Any, end_token: int, *, tidies: bool = False) -> None:
        self._tokenizer, self.end_token, self._tidies = tokenizer, end_token, tidies

    @classmethod
    def from_merges(cls, merges: Sequence[str]) -> "Vocabulary":
        tokenizers = _tokenizers()
        pairs = [tuple(merge.split(" ")) for merge in merges]
        pieces = dict.fromkeys([_END, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, pairs)])
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, pairs))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        return cls(tokenizer, end_token=0)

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


def _tokenizers() -> Any:
    return require("tokenizers", extra="regions", purpose="Tokenising sentences")
