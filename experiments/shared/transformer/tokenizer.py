"""Tokenizers of the `tokenizers` package, from whichever files a model comes with."""

from pathlib import Path
from typing import Any

import jaxpar
from experiments.shared.extras import require
from experiments.shared.hub import model_config, model_file
from experiments.shared.text_files import read_text


def load_tokenizer(location: str) -> Any:
    """The `tokenizers.Tokenizer` of a model folder or hub name, with padding and truncation off.

    It reads `tokenizer.json`, else BERT's `vocab.txt`, else GPT-2's `vocab.json` and `merges.txt`.
    """
    tokenizers = require("tokenizers", extra="hub", purpose="Tokenising text")
    try:
        definition = _definition(tokenizers, location)
        tokenizer = tokenizers.Tokenizer.from_str(definition)
    except jaxpar.InputError:
        raise
    except Exception as error:  # The package raises plain `Exception`s.
        raise jaxpar.InputError(f"The tokenizer files of {location} are damaged: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _definition(tokenizers: Any, location: str) -> str:
    failures = []

    def find(name: str) -> Path | None:
        # A mirror, or the hub's cache when offline, can't always tell an absent file from an unreachable one.
        try:
            return model_file(location, name)
        except jaxpar.InputError as error:
            failures.append(error)
            return None

    if whole := find("tokenizer.json"):
        return read_text(whole)
    if words := find("vocab.txt"):
        options = model_config(location, "tokenizer_config.json")
        return tokenizers.BertWordPieceTokenizer(
            {word.strip(): number for number, word in enumerate(read_text(words).rstrip("\n").split("\n"))},
            lowercase=options.get("do_lower_case", True),
            strip_accents=options.get("strip_accents"),
            handle_chinese_chars=options.get("tokenize_chinese_chars", True),
        ).to_str()
    if (pieces := find("vocab.json")) and (merges := find("merges.txt")):
        tokenizer = tokenizers.ByteLevelBPETokenizer(str(pieces), str(merges))
        tokenizer.add_special_tokens(["<|endoftext|>"])
        return tokenizer.to_str()
    if failures:
        raise failures[0]
    raise jaxpar.InputError(
        f"{location} has no tokenizer. It needs a tokenizer.json, a vocab.txt, or a vocab.json with its merges.txt."
    )
