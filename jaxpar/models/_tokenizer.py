"""Tokenizers of the `tokenizers` package, from whichever files a model comes with."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxpar._errors import InputError, import_extra
from jaxpar.models._source import Source
from jaxpar.storage import PathLike

_VOCABULARIES = (("tokenizer.json",), ("vocab.txt",), ("vocab.json", "merges.txt"))
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TOKENIZER_FILES = (*(name for names in _VOCABULARIES for name in names), *_SETTINGS)


def load_tokenizer(source: PathLike, *, revision: str | None = None) -> Any:
    """The tokenizer of a model's folder or hub name, with padding and truncation off.

    It reads `tokenizer.json`, else BERT's `vocab.txt`, else GPT-2's `vocab.json` and `merges.txt`. The result is a
    `tokenizers.Tokenizer` before version 1 of that package, and from then on has the same methods for encoding.
    """
    tokenizers, files = _package(), Source(source, revision)
    vocabulary = vocabulary_files(files)
    if not vocabulary:
        raise no_tokenizer(files)
    options = files.config(_SETTINGS[0]).values if vocabulary[0].name == "vocab.txt" else {}
    is_old = tokenizers.__version__.startswith("0.")
    try:
        definition = _definition(vocabulary, options) | {"padding": None, "truncation": None}
        if not is_old:
            return _Compiled(definition)
        if definition.get("version") != "2.0":
            return tokenizers.Tokenizer.from_str(json.dumps(definition))
    except Exception as error:  # The package raises plain `Exception`s.
        raise InputError(f"The tokenizer files of {files} are damaged: {error}") from None
    raise InputError(
        f"The tokenizer.json of {files} is in the format of tokenizers 1, and {tokenizers.__version__} is installed. "
        "Run: pip install 'tokenizers>=1'"
    )


class _Compiled:
    """tokenizers 1 splits a tokenizer into a description and an encoder that can't be changed. This joins them."""

    def __init__(self, definition: dict[str, Any]) -> None:
        self._definition = definition
        self._encoder = _package().Tokenizer.from_str(json.dumps(definition)).compile()
        self._padding: Any = None
        self._truncation: Any = None

    def encode(self, sequence: str, pair: str | None = None, *, add_special_tokens: bool = True) -> Any:
        texts = sequence if pair is None else (sequence, pair)
        return self.encode_batch([texts], add_special_tokens=add_special_tokens)[0]

    def encode_batch(self, input: Sequence[str | tuple[str, str]], *, add_special_tokens: bool = True) -> list[Any]:
        return self._encoder.encode_batch(
            input, add_special_tokens=add_special_tokens, padding=self._padding, truncation=self._truncation
        )

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._encoder.decode(ids, skip_special_tokens)

    def decode_batch(self, sequences: Sequence[Sequence[int]], skip_special_tokens: bool = True) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def enable_padding(self, **options: Any) -> None:
        self._padding = _package().Padding(**options)

    def enable_truncation(self, max_length: int, **options: Any) -> None:
        self._truncation = _package().Truncation(max_length, **options)

    def no_padding(self) -> None:
        self._padding = None

    def no_truncation(self) -> None:
        self._truncation = None

    def token_to_id(self, token: str) -> int | None:
        return self._encoder.token_to_id(token)

    def id_to_token(self, id: int) -> str | None:
        return self._encoder.id_to_token(id)

    def get_vocab(self, with_added_tokens: bool = True) -> dict[str, int]:
        return self._encoder.get_vocab(with_added_tokens)

    def get_vocab_size(self, with_added_tokens: bool = True) -> int:
        return self._encoder.get_vocab_size(with_added_tokens)

    def num_special_tokens_to_add(self, is_pair: bool) -> int:
        return len(self._encoder.encode(("", "") if is_pair else ""))

    def to_str(self) -> str:
        """As it was loaded. tokenizers 1 would write a format that transformers can't read."""
        return json.dumps(self._definition)


def _package() -> Any:
    return import_extra("tokenizers", "hub", "Tokenising text")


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


def _definition(files: list[Path], options: Mapping[str, Any]) -> dict[str, Any]:
    """The content of a `tokenizer.json`, which is the one way to build a tokenizer that all versions have."""
    text = files[0].read_text("utf-8-sig")
    if files[0].name == "tokenizer.json":
        return json.loads(text)
    if files[0].name == "vocab.txt":
        return _bert({word.strip(): number for number, word in enumerate(text.rstrip("\n").split("\n"))}, options)
    lines = files[1].read_text("utf-8-sig").split("\n")
    return _gpt2(json.loads(text), [line.split(" ") for line in lines if line and not line.startswith("#version")])


def _bert(vocabulary: dict[str, int], options: Mapping[str, Any]) -> dict[str, Any]:
    if missing := [name for name in ("[CLS]", "[SEP]") if name not in vocabulary]:
        raise ValueError(f"vocab.txt has no {missing[0]}.")
    marks = ("[UNK]", "[SEP]", "[CLS]", "[PAD]", "[MASK]")
    return {
        "version": "1.0",
        "added_tokens": [_special(name, vocabulary[name]) for name in marks if name in vocabulary],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": options.get("tokenize_chinese_chars", True),
            "strip_accents": options.get("strip_accents"),
            "lowercase": options.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "sep": ["[SEP]", vocabulary["[SEP]"]],
            "cls": ["[CLS]", vocabulary["[CLS]"]],
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
    }


def _gpt2(vocabulary: dict[str, int], merges: list[list[str]]) -> dict[str, Any]:
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [_special("<|endoftext|>", vocabulary.get("<|endoftext|>", len(vocabulary)))],
        **dict.fromkeys(("pre_tokenizer", "post_processor", "decoder"), by_bytes),
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }


def _special(name: str, number: int) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": number, "content": name, "special": True, **flags}
