"""The settings in a model's JSON files, and the classes that they name.

Each setting is applied, known to be harmless, or refused. A reader takes what it applies with `Config.get`, states what
it supports in one way only with `Config.require`, and ends with `Config.refuse_rest`.
"""

import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxpar._errors import InputError, check_count, shorten

Classes = int | Sequence[str]

# What any config.json of transformers may hold without changing a result here: notes, names, settings of PyTorch and
# of new weights, and then the defaults of `generate`, which earlier versions kept in this file.
HARMLESS = """
    model_type architectures transformers_version *name_or_path _commit_hash tokenizer_class task_specific_params
    finetuning_task problem_type id2label label2id *num_labels *_token_id *_token_ids sbert_* sentence_transformers
    *dtype initializer_range output_* return_dict* use_cache use_bfloat16 torchscript xla_device *attn_implementation*
    gradient_checkpointing chunk_size_feed_forward *loss_type tf_legacy_loss tie_encoder_decoder
    max_length min_length do_sample early_stopping num_beam* temperature top_k top_p typical_p *_penalty *_cutoff prefix
    *no_repeat_ngram_size bad_words_ids num_return_sequences remove_invalid_values *suppress_tokens
"""


class Config:
    """One JSON file, which remembers the keys that were read. `place` names it in messages."""

    def __init__(self, values: Mapping[str, Any], place: str) -> None:
        self.values, self.place, self._read = values, place, set[str]()

    def get(self, keys: str, default: Any) -> Any:
        """The first of these `keys`, which spaces part, that isn't absent or null. It must be of `default`'s kind."""
        self._read.update(keys.split())
        key = next((key for key in keys.split() if self.values.get(key) is not None), None)
        if key is None:
            return default
        if not isinstance(self.values[key], int | float if isinstance(default, float) else type(default)):
            raise InputError(f"{key} is {self.values[key]!r} in {self.place}, but must be a value like {default!r}.")
        return self.values[key]

    def part(self, key: str) -> "Config":
        return Config(self.get(key, {}), f"the {key} in {self.place}")

    def require(self, advice: str = "Give a model with that setting.", /, **supported: Any) -> None:
        """Refuses any of these settings that is present with another value."""
        self._read.update(supported)
        for key, value in supported.items():
            if self.values.get(key, value) not in (value, value or None):
                raise InputError(f"{key} is {self.values[key]!r} in {self.place}, but must be {value!r}. {advice}")

    def refuse_rest(self, *harmless: str) -> None:
        """Refuses each setting that wasn't read, unless it is null, empty, or matches a glob in these texts."""
        rest = [key for key, value in self.values.items() if key not in self._read and value not in (None, {}, [])]
        if unknown := [key for key in rest if not matches(key, " ".join(harmless))]:
            raise InputError(
                f"jaxpar can't apply {shorten(unknown)} in {self.place}, so its results might be wrong. If such a "
                "setting changes nothing, delete it from that file, in a copy of the model's folder."
            )

    def class_names(self, count: int) -> list[str]:
        names = self.get("id2label", {}) or {str(n): name for n, name in enumerate(self.get("label_names", []))}
        return [str(names.get(str(number), number)) for number in range(count)]


@dataclass(frozen=True)
class Origin:
    """What a model remembers for `save`, which then needs neither the network nor the model's first folder.

    Attributes:
        config: Its config.json, without what describes a head that was replaced.
        files: The name and content of its tokenizer's files, its chat templates and its settings for generation.
        address: The `Source.address` of its files, as long as it has their weights.
        kind: The `model_type` that it has there.
        dtype: The type of the weights in its files.
        size: For a ResNet, the side of the images that its files name.
        mark: For a ResNet, a sum of weights as they were loaded, which tells whether it has been trained since.
        calls: For a ResNet, each `(is training, height, width)` that it was called with. A trainer's copies of the
            model share this set, since a size is known while a step is traced and is no part of its state.
    """

    config: str = field(default="{}", repr=False)
    files: tuple[tuple[str, bytes], ...] = field(default=(), repr=False)
    layout: str | None = None
    address: tuple[str, str | None] | None = field(default=None, repr=False)
    kind: str = field(default="", repr=False)
    dtype: str = field(default="float32", repr=False)
    size: int = field(default=224, repr=False)
    mark: float = field(default=0.0, repr=False, compare=False)
    calls: set[tuple[bool, int, int]] = field(default_factory=set, repr=False, compare=False)


def matches(name: str, globs: str) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs.split())


def token_ids(given: Any) -> tuple[int, ...]:
    """transformers' files give one id, a list of them, or null."""
    return () if given is None else tuple(np.ravel(given).tolist())


def class_names(classes: Classes | None) -> tuple[str, ...]:
    """A count gives classes that are named by their numbers, and None gives none."""
    if classes is None:
        return ()
    if isinstance(classes, int | np.integer):
        check_count("classes", classes)
        return tuple(map(str, range(classes)))
    if isinstance(classes, str) or not hasattr(classes, "__len__") or not len(classes):
        raise InputError(f"classes must be a count or a list of names, not {classes!r}.")
    return tuple(map(str, classes))


def keeps_head(stored: Sequence[str], wanted: Classes | None) -> bool:
    """Whether a stored head is the one that was asked for."""
    names = class_names(wanted)
    return len(names) == len(stored) if isinstance(wanted, int | np.integer) else names in ((), tuple(stored))


def labels_for_config(names: Sequence[str]) -> dict[str, object]:
    return {"id2label": dict(enumerate(names)), "label2id": {name: n for n, name in enumerate(names)}} if names else {}
