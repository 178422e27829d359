"""Tokenizers of the `tokenizers` package, from whichever files a model comes with."""

from pathlib import Path
from typing import Any

from jaxpar._errors import InputError
from jaxpar._files._writing import PathLike
from jaxpar.models._source import Source, require

_VOCABULARIES = (("tokenizer.json",), ("vocab.txt",), ("vocab.json", "merges.txt"))
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TOKENIZER_FILES = (*(name for names in _VOCABULARIES for name in names), *_SETTINGS)


def load_tokenizer(source: PathLike, *, revision: str | None = None) -> Any:
    """The `tokenizers.Tokenizer` of a model's folder or hub name, with padding and truncation off.

    It reads `tokenizer.json`, else BERT's `vocab.txt`, else GPT-2's `vocab.json` and `merges.txt`.
    """
    tokenizers, files = require("tokenizers", "Tokenising text"), Source(source, revision)
    vocabulary = vocabulary_files(files)
    if not vocabulary:
        raise no_tokenizer(files)
    options = files.config(_SETTINGS[0]).values if vocabulary[0].name == "vocab.txt" else {}
    try:
        tokenizer = tokenizers.Tokenizer.from_str(_definition(tokenizers, vocabulary, options))
    except Exception as error:  # The package raises plain `Exception`s.
        raise InputError(f"The tokenizer files of {files} are damaged: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def vocabulary_files(source: Source) -> list[Path]:
    for names in _VOCABULARIES:
        if len(found := list(filter(None, map(source.find, names)))) == len(names):
            return found
    return []


def tokenizer_files(source: Source) -> tuple[tuple[str, bytes], ...]:
    """The names and contents of the files that transformers makes the tokenizer from; none if there is none."""
    vocabulary = vocabulary_files(source)
    files = [*vocabulary, *filter(None, map(source.find, _SETTINGS))] if vocabulary else []
    return tuple((file.name, file.read_bytes()) for file in files)


def no_tokenizer(source: Source) -> InputError:
    return source.lacks("tokenizer", "It needs a tokenizer.json, a vocab.txt, or a vocab.json with its merges.txt.")


def _definition(tokenizers: Any, files: list[Path], options: Any) -> str:
    if files[0].name == "vocab.json":
        tokenizer = tokenizers.ByteLevelBPETokenizer(*map(str, files))
        tokenizer.add_special_tokens(["<|endoftext|>"])
        return tokenizer.to_str()
    text = files[0].read_text("utf-8-sig")
    if files[0].name == "tokenizer.json":
        return text
    return tokenizers.BertWordPieceTokenizer(
        {word.strip(): number for number, word in enumerate(text.rstrip("\n").split("\n"))},
        lowercase=options.get("do_lower_case", True),
        strip_accents=options.get("strip_accents"),
        handle_chinese_chars=options.get("tokenize_chinese_chars", True),
    ).to_str()
