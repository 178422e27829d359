"""TRL's records as tokens. A prompt and its completion are both texts, or both lists of messages."""

import itertools
import operator
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

import jaxpar

Record = Mapping[str, Any]
Tokens = dict[str, np.ndarray]  # "tokens", and whether each is "trained".


class Texts:
    """Tokenises for the model in `origin`, into at most `length` tokens. `ends` are the ids that end a plain text."""

    def __init__(self, origin: str, template: str | None, ends: tuple[int, ...], length: int, cut: bool) -> None:
        self._origin, self._template, self._ends, self._length, self._cut = origin, template, ends, length, cut

    def __getstate__(self) -> dict[str, Any]:  # A loader's process builds its own tokenizer.
        return {name: value for name, value in vars(self).items() if name.startswith("_")}

    @cached_property
    def chat(self) -> jaxpar.lm.Chat:
        return jaxpar.lm.chat(self._origin, template=self._template)

    @cached_property
    def tokenizer(self) -> Any:
        return jaxpar.models.load_tokenizer(self._origin)

    def stop(self, prompt: Any) -> tuple[int, ...]:
        return self._ends if isinstance(prompt, str) else self.chat.stop

    def prompt(self, prompt: Any, record: Record) -> list[int]:
        tokens = self._plain(prompt) if isinstance(prompt, str) else self.chat.prompt({**record, "messages": prompt})
        if not 0 < len(tokens) <= self._length:
            raise jaxpar.InputError(f"Its prompt has {len(tokens)} tokens, but needs 1 to --length {self._length}.")
        return tokens

    def completed(self, prompt: Any, completion: Any, record: Record) -> Tokens:
        """Only the completion is trained: a text with an end token after it, or else the assistant's messages."""
        if isinstance(prompt, str) != isinstance(completion, str):
            raise jaxpar.InputError("A prompt and its completion must both be texts, or both lists of messages.")
        if isinstance(prompt, str):
            tokens = self._plain(prompt + completion)
            if not completion or not self._ends:
                raise jaxpar.InputError(
                    "Its completion is empty." if self._ends else "The model names no eos_token_id."
                )
            tokens += [self._ends[0]] * (not tokens or tokens[-1] not in self._ends)
            first = max(_shared(self._plain(prompt), tokens), 1)
            found = {"tokens": np.array(tokens, np.int32), "trained": np.arange(len(tokens)) >= first}
        else:
            messages = (
                [*prompt, *completion] if isinstance(prompt, list) and isinstance(completion, list) else completion
            )
            found = self.chat({**record, "messages": messages}, first=len(prompt))
        if (count := len(found["tokens"])) > self._length and not self._cut:
            raise jaxpar.InputError(f"It has {count} tokens, more than --length {self._length}. Raise that, or --cut.")
        if not found["trained"][1 : self._length].any():
            raise jaxpar.InputError(f"Nothing is left to train on in its first {self._length} tokens. Raise --length.")
        return {name: values[: self._length] for name, values in found.items()}

    def _plain(self, text: str) -> list[int]:
        # JSON can spell half of an emoji, which no tokenizer accepts.
        return list(self.tokenizer.encode(re.sub("[\ud800-\udfff]", "\ufffd", text)).ids)


def _shared(one: Any, other: Any) -> int:
    """How many items both start with."""
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


def has(record: Record, *fields: str) -> bool:
    """A table's columns give None where a record had no such field."""
    return all(record.get(field) is not None for field in fields)


def wrong_fields(record: Record, wanted: str) -> jaxpar.InputError:
    present = ", ".join(field for field in record if has(record, field))
    return jaxpar.InputError(f"It has the fields {present}, but needs {wanted}.")


def preference(record: Record) -> tuple[Any, Any, Any]:
    """The prompt, the chosen and the rejected answer. With no prompt of their kind, it is what both start with."""
    if not has(record, "chosen", "rejected"):
        raise wrong_fields(record, "chosen and rejected")
    prompt, chosen, rejected = record.get("prompt"), record["chosen"], record["rejected"]
    if type(chosen) is not type(rejected) or not isinstance(chosen, str | list):
        raise jaxpar.InputError("Its chosen and rejected must both be texts, or both lists of messages.")
    if type(prompt) is type(chosen):
        return prompt, chosen, rejected
    shared = _shared(chosen[:-1], rejected[:-1])
    if shared < 1 or (prompt is not None and isinstance(chosen, str)):
        raise jaxpar.InputError(
            "Its prompt must be of the kind of its answers, or else both answers must start with it."
        )
    shared -= chosen[shared - 1] == " "  # A space belongs to the word after it.
    return chosen[:shared], chosen[shared:], rejected[shared:]


def question(record: Record) -> tuple[Any, str | None]:
    """The prompt of a record of any recipe, and the answer that it gives as the right one, if any."""
    if has(record, "chosen", "rejected"):
        prompt, answer, _ = preference(record)
    elif has(record, "prompt"):
        prompt, answer = record["prompt"], record.get("completion")
    elif isinstance(messages := record.get("messages"), list) and messages:
        is_answered = isinstance(messages[-1], Mapping) and messages[-1].get("role") == "assistant"
        prompt, answer = (messages[:-1], messages[-1:]) if is_answered else (messages, None)
    else:
        raise wrong_fields(record, "prompt or messages")
    text = answer[-1].get("content") if answer and isinstance(answer, list) else answer
    return prompt, text if isinstance(text, str) else None
