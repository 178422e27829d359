"""Tokenizers of the `tokenizers` package, from the files that transformers keeps beside a model.

Each is described as the content of a `tokenizer.json`, which is the one way to build a tokenizer that all versions of
the package have. As in transformers, BERT's and GPT-2's take only the vocabulary from that file, and the rest from
their settings.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxpar._errors import InputError, import_extra
from jaxpar.models._config import Config
from jaxpar.models._files import Source
from jaxpar.storage import PathLike

_VOCABULARIES = (("tokenizer.json",), ("vocab.txt",), ("vocab.json", "merges.txt"))
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (*(name for names in _VOCABULARIES for name in names), *_SETTINGS, _TEMPLATES[0])

_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_USUAL_MARKS = {
    "bert": {role: f"[{role.removesuffix('_token').upper()}]" for role in _ROLES[2:]},
    "gpt2": dict.fromkeys(_ROLES[:3], "<|endoftext|>"),
}
# The settings that a tokenizer.json holds too, with their places there.
_IN_BOTH_FILES = {
    "do_lower_case": ("normalizer", "lowercase"),
    "strip_accents": ("normalizer", "strip_accents"),
    "tokenize_chinese_chars": ("normalizer", "handle_chinese_chars"),
    "add_prefix_space": ("pre_tokenizer", "add_prefix_space"),
}
# Notes, settings of padding, truncation, decoding and chats, and those that transformers itself no longer applies.
_HARMLESS = """
    *_file name_or_path *_class backend is_local local_files_only verbose use_fast from_slow
    *max_len* *_side stride truncation* padding pad_to_multiple_of pad_token_type_id model_input_names *_offsets
    clean_up_tokenization_spaces* errors chat_* response_* use_default_system_prompt spaces_between_special_tokens
    do_basic_tokenize never_split legacy extra_ids vocab_size add_bos_token add_eos_token
"""


def load_tokenizer(source: PathLike, *, revision: str | None = None) -> Any:
    """The tokenizer of a model's folder or hub name, with padding and truncation off.

    It reads `tokenizer.json`, else BERT's `vocab.txt`, else GPT-2's `vocab.json` and `merges.txt`, and applies or
    refuses each setting beside them. The result is a `tokenizers.Tokenizer` before version 1 of that package, and from
    then on has the same methods for encoding.
    """
    tokenizers, files = _package(), Source(source, revision).or_base(_SETTINGS[0])
    is_old = tokenizers.__version__.startswith("0.")
    try:
        definition = _definition(files) | {"padding": None, "truncation": None}
        if is_old and definition.get("version") == "2.0":
            raise InputError(
                f"The tokenizer.json of {files} is in the format of tokenizers 1, and {tokenizers.__version__} is "
                "installed. Run: pip install 'tokenizers>=1'"
            )
        return tokenizers.Tokenizer.from_str(json.dumps(definition)) if is_old else _Compiled(definition)
    except InputError:
        raise
    except Exception as error:  # The package raises plain `Exception`s.
        raise InputError(f"The tokenizer files of {files} are damaged ({error!r}). Download them again.") from None


class _Compiled:
    """tokenizers 1 splits a tokenizer into a description and an encoder that can't be changed. This joins them."""

    def __init__(self, definition: dict[str, Any]) -> None:
        self._definition = definition
        self._encoder = _package().Tokenizer.from_str(json.dumps(definition)).compile()
        self._padding: Any = None
        self._truncation: Any = None

    def __getattr__(self, name: str) -> Any:
        if name not in ("token_to_id", "id_to_token", "get_vocab", "get_vocab_size"):
            raise AttributeError(name)
        return getattr(self._encoder, name)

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

    def num_special_tokens_to_add(self, is_pair: bool) -> int:
        return len(self._encoder.encode(("", "") if is_pair else ""))

    def to_str(self) -> str:
        """Gives the JSON that it was built from. tokenizers 1 would write a format that transformers can't read."""
        return json.dumps(self._definition)


def _package() -> Any:
    return import_extra("tokenizers", "hub", "Tokenising text")


def vocabulary_files(source: Source) -> list[Path]:
    for names in _VOCABULARIES:
        if len(found := list(filter(None, map(source.find, names)))) == len(names):
            return found
    raise source.lacks("tokenizer", "It needs a tokenizer.json, a vocab.txt, or a vocab.json with its merges.txt.")


def tokenizer_files(source: Source) -> dict[str, bytes]:
    """The files that transformers makes the tokenizer and its chat templates from."""
    return source.contents(*TOKENIZER_FILES, *_TEMPLATES[1:], "spiece.model", "tokenizer.model")


def _definition(source: Source) -> dict[str, Any]:
    files, settings = vocabulary_files(source), source.config(_SETTINGS[0])
    kind, text = _kind(source, settings, files[0].name), files[0].read_text("utf-8-sig")
    stored: dict[str, Any] = json.loads(text) if files[0].name == "tokenizer.json" else {}
    if files[0].name == "vocab.txt":
        model: Any = {"vocab": {word.rstrip(): number for number, word in enumerate(text.rstrip("\n").split("\n"))}}
    elif files[0].name == "vocab.json":
        lines = [line for line in files[1].read_text("utf-8-sig").split("\n") if not line.startswith("#version")]
        model = {"vocab": json.loads(text), "merges": [line.split(" ") for line in lines if line]}
        settings.require(add_bos_token=False, add_eos_token=False)
    else:
        model = stored["model"]
    marks, added = _added_tokens(source, settings, kind, stored.get("added_tokens", []), model["vocab"])
    if kind == "bert":
        stored = _bert(model["vocab"], settings, marks, {token["content"]: token["id"] for token in added})
    elif kind == "gpt2":
        stored = _gpt2(model, settings, stored.get("post_processor"))
    for key, (part, field) in _IN_BOTH_FILES.items():
        if settings.values.get(key) is not None and field in (stored.get(part) or {}):
            settings.require("Make it agree with tokenizer.json.", **{key: stored[part][field]})
    settings.require(split_special_tokens=False)
    settings.refuse_rest(_HARMLESS, "*_token *_special_tokens", *_IN_BOTH_FILES)
    return stored | {"added_tokens": added}


def _kind(source: Source, settings: Config, vocabulary: str) -> str | None:
    """Whether transformers builds it as "bert" or as "gpt2". Any other is what its tokenizer.json says."""
    config = source.config()
    name = settings.get("tokenizer_class", "") or config.get("tokenizer_class", "") or config.get("model_type", "")
    kind = name.removesuffix("Fast").removesuffix("Tokenizer").lower()
    kind = "bert" if kind in ("distilbert", "electra", "mobilebert", "convbert", "squeezebert") else kind
    usual = {"vocab.txt": "bert", "vocab.json": "gpt2"}.get(vocabulary)
    if (usual and kind not in ("", usual)) or kind.startswith("bertjapanese"):
        raise InputError(
            f"The tokenizer of {source} is a {name}, which jaxpar can't build from {vocabulary}. Tokenise your texts "
            "with transformers' AutoTokenizer."
        )
    return kind if kind in _USUAL_MARKS else usual


def _added_tokens(
    source: Source, settings: Config, kind: str | None, stored: list[dict[str, Any]], vocabulary: Any
) -> tuple[dict[str, str], list[dict[str, Any]]]:
    """The text for each role, such as "cls_token", and all tokens that are never split, as in a tokenizer.json."""

    def token(given: Any, special: bool = True) -> dict[str, Any]:
        given = given if isinstance(given, dict) else {"content": given}
        flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special, "content": ""}
        return {key: given.get(key, usual) for key, usual in flags.items()} | {"special": special}

    def listed(values: Any) -> list[dict[str, Any]]:
        more = values.get("extra_special_tokens") or values.get("additional_special_tokens") or []
        own = (key for key in values if key.endswith("_token") and key not in _ROLES)
        named = [values.get(key) for key in (*_ROLES, *own)] + list(more.values() if isinstance(more, dict) else more)
        return [token(each) for each in named if isinstance(each, str | dict)]

    given = _USUAL_MARKS.get(kind or "", {}) | dict(settings.values)
    numbered = {int(number): each for number, each in settings.get("added_tokens_decoder", {}).items()}
    if "added_tokens_decoder" not in settings.values:  # Earlier versions of transformers had two files for this.
        older = source.config(_SETTINGS[1])
        older.refuse_rest("*_token *_special_tokens")
        special = {each["content"] for each in listed(given | {k: v for k, v in older.values.items() if k in _ROLES})}
        numbered = {n: token(text, text in special) for text, n in source.config(_SETTINGS[2]).values.items()}
        numbered |= {each["id"]: each for each in stored}
        given |= older.values
    earlier = ([] if kind else stored) + [numbered[number] for number in sorted(numbered)]
    tokens = {each["content"]: token(each, each.get("special", False)) for each in earlier}
    for each in listed(given):
        tokens.setdefault(each["content"], each)
    marks = {role: token(given[role])["content"] for role in _ROLES if given.get(role)}
    ids = dict(vocabulary) if isinstance(vocabulary, dict) else {text: n for n, (text, _) in enumerate(vocabulary)}
    if absent := [text for text in marks.values() if kind == "bert" and text in ("[CLS]", "[SEP]") and text not in ids]:
        raise ValueError(f"the vocabulary has no {absent[0]}")
    for text, each in tokens.items():
        each |= {"id": ids.setdefault(text, len(ids)), "special": each["special"] or text in marks.values()}
    return marks, list(tokens.values())


def _bert(vocabulary: dict[str, int], settings: Config, marks: dict[str, str], ids: dict[str, int]) -> dict[str, Any]:
    ends = {role: [marks[f"{role}_token"], ids[marks[f"{role}_token"]]] for role in ("sep", "cls")}
    pieces = {"unk_token": marks["unk_token"], "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "version": "1.0",
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.values.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", **ends},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", "vocab": vocabulary, **pieces},
    }


def _gpt2(model: dict[str, Any], settings: Config, post_processor: Any) -> dict[str, Any]:
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    return {
        "version": "1.0",
        "pre_tokenizer": by_bytes | {"add_prefix_space": settings.get("add_prefix_space", False)},
        "post_processor": post_processor or by_bytes,
        "decoder": by_bytes,
        "model": {"type": "BPE", "vocab": model["vocab"], "merges": model["merges"]},
    }
