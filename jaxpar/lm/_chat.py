"""Conversations as tokens, by the model's own chat template, with the assistant's tokens marked.

A template says nothing of where a turn is, and may rewrite earlier turns when later ones come. So a conversation is
rendered again, with a mark at the end of each of its texts. The marks count only if the rest of the rendering is the
same text. A turn that can't be found in this way is refused, never guessed.
"""

import datetime
import functools
import itertools
import json
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from jaxpar._errors import InputError, import_extra
from jaxpar.models import Source, load_tokenizer, token_ids
from jaxpar.storage import PathLike

Messages = Sequence[Mapping[str, Any]]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MARK = "\ufdd0"  # Unicode keeps this character for a program's own use.
_ANSWERED = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
# The day that Llama 3's template falls back on. Today's date would give a resumed run other tokens.
_TODAY = datetime.datetime(2024, 7, 26)


def chat(source: PathLike, *, template: str | None = None, revision: str | None = None, **variables: Any) -> "Chat":
    """The function from a conversation to `{"tokens", "trained"}`, for a model's folder or hub name.

    Args:
        template: The text of a Jinja template to use instead of the model's own, as a base model needs.
        variables: For the template, such as `enable_thinking=False` or `date_string="1 May 2027"`.
    """
    files = Source(source, revision).or_base("tokenizer_config.json")
    settings = {**files.config("special_tokens_map.json").values, **files.config("tokenizer_config.json").values}
    file = files.find("chat_template.jinja")
    stored: Any = template or (file.read_text("utf-8-sig") if file else settings.get("chat_template"))
    listed = stored if isinstance(stored, list) else [{"name": "default", "template": stored}]
    templates = {each["name"]: each["template"] for each in listed}
    if not template and (file := files.find("additional_chat_templates/tool_use.jinja")):
        templates["tool_use"] = file.read_text("utf-8-sig")
    if not templates.get("default"):
        raise files.lacks("chat template", "Take its instruction-tuned version, or give a template of your own.")
    named = {
        key: x.get("content") if isinstance(x, dict) else x for key, x in settings.items() if key.endswith("_token")
    }
    ends = [
        token_ids(files.config(name).values.get("eos_token_id")) for name in ("generation_config.json", "config.json")
    ]
    return Chat(str(files), templates, {key: x for key, x in named.items() if x} | variables, ends[0] or ends[1])


class Chat:
    """What `chat` returns. Call it with a conversation, or give it to `jaxpar.data.map`.

    Attributes:
        tokenizer: The model's tokenizer, whose `decode` turns generated tokens into text.
        stop: The ids that end a turn of the assistant, for `generate`.
    """

    def __init__(self, source: str, templates: dict[str, str], variables: dict[str, Any], ends: Sequence[int]) -> None:
        self._source, self._templates, self._variables = source, templates, variables
        self.tokenizer = load_tokenizer(source)
        self._find_header()
        tail = self._text(_ANSWERED).partition(_MARK)[2]
        added = json.loads(self.tokenizer.to_str())["added_tokens"]
        special = {token["id"]: token["content"] for token in added if token["special"]}
        enders = [token for token in self.encode(tail) if token in special][:1]
        self._has_ender, self._has_tail = bool(enders), bool(tail)
        own = self.tokenizer.token_to_id(variables.get("eos_token", ""))
        self.stop: tuple[int, ...] = tuple(dict.fromkeys([*enders, *ends, *token_ids(own)]))
        self._enders = re.compile("|".join(re.escape(special[token]) for token in self.stop if token in special))
        self._arguments = source, templates, variables, ends

    def _find_header(self) -> None:
        """Each turn of the assistant has the header. A prompt may go on with an opening, such as `<think>`."""
        question = _ANSWERED[:1]
        asked, prompt = self._text(question), self._text(question, add_generation_prompt=True)
        shared = len(prompt[: _shared(prompt, self._text([*_ANSWERED, *question]))].removesuffix("<"))
        shared = shared if shared >= len(asked) else len(prompt)  # Such a template treats the last question apart.
        self._header, self._opening = prompt[:shared].removeprefix(asked), prompt[shared:]
        self._spaces = len(prompt) - len(prompt.rstrip())

    def _for(self, given: Messages | Mapping[str, Any], tools: Any) -> tuple["Chat", list[dict[str, Any]]]:
        """A copy whose template gets this conversation's own variables, and the conversation's messages."""
        record: Mapping[str, Any] = given if isinstance(given, Mapping) and "messages" in given else {"messages": given}
        messages, own = _checked(record["messages"]), object.__new__(Chat)
        vars(own).update(vars(self))  # `copy.copy` would go through `__reduce__`, and read the tokenizer again.
        try:
            tools, variables = (
                json.loads(x) if isinstance(x, str) else x
                for x in (tools or record.get("tools"), record.get("chat_template_kwargs"))
            )
            own._variables = self._variables | _without_nulls(dict(variables or {}))
        except (ValueError, TypeError) as error:
            raise InputError(f"tools must be a list and chat_template_kwargs a dict, or their JSON: {error}.") from None
        if own._variables != self._variables:
            own._find_header()
        # A table gives each object the fields of all others, as nulls. The model would learn to write those.
        if any(x["role"] == "user" and x.get("tool_calls", ()) is None for x in record["messages"]):
            messages, tools = _without_nulls([messages, tools])
        own._variables |= {"tools": tools} if tools else {}
        return own, messages

    def __reduce__(self) -> tuple[Any, ...]:  # For loader processes. A tokenizer can't always be pickled.
        return Chat, self._arguments

    def encode(self, text: str) -> list[int]:
        """The ids of a text, with no token added."""
        # JSON can spell half of an emoji, which no tokenizer accepts.
        return list(self.tokenizer.encode(re.sub("[\ud800-\udfff]", "\ufffd", text), add_special_tokens=False).ids)

    def prompt(self, messages: Messages | Mapping[str, Any], *, tools: Any = None) -> list[int]:
        """The tokens after which the assistant answers this conversation, which may be a record too."""
        own, conversation = self._for(messages, tools)
        return self.encode(own._text(conversation, add_generation_prompt=True))

    def __call__(
        self, messages: Messages | Mapping[str, Any], _: Any = None, /, *, first: int = 0, tools: Any = None
    ) -> dict[str, np.ndarray]:
        """`trained` is true on the assistant's tokens and on the token that ends each of its turns.

        Args:
            messages: A list of `{"role", "content"}`, or a record that has one as "messages", and perhaps "tools" and
                "chat_template_kwargs".
            first: The messages before this one are only read. For a prompt and a completion, it is the prompt's length.
        """
        own, conversation = self._for(messages, tools)
        return own._marked(conversation, first)

    def _marked(self, conversation: list[dict[str, Any]], first: int) -> dict[str, np.ndarray]:
        turns = [place for place, each in enumerate(conversation) if each["role"] == "assistant" and place >= first]
        if not turns:
            roles = ", ".join(dict.fromkeys(each["role"] for each in conversation[first:]))
            raise InputError(f'There is nothing to train on: no message has the role "assistant", only {roles}.')
        text = self._text(conversation)
        tokens = self.encode(text)
        trained, done, anchor = np.zeros(len(tokens), bool), 0, (0, 0)

        def count(end: int) -> int:
            """How many tokens lie wholly before this character. Tokenising can start anew at a special token."""
            part = self.encode(text[anchor[0] : end])
            return anchor[1] + _shared(part, tokens[anchor[1] : anchor[1] + len(part)])

        ends = self._ends_of_texts(conversation, turns, text)
        others = [place for place, each in enumerate(conversation) if each["role"] != "assistant"]
        of_others = self._ends_of_texts(conversation, others, text).values()
        for place in turns:
            start, done = self._span(conversation, place, text, done, ends.get(place))
            begin, ender = count(start), self._enders.search(text, done) if self._has_ender else None
            last = count(ender.end()) if ender else count(done) + self._has_tail
            is_next_turn = ender and self._header.strip() and self._header in text[done : ender.start()]
            if last <= begin or (self._has_ender and (not ender or is_next_turn or tokens[last - 1] not in self.stop)):
                self._lost(place, "has no token that ends it")
            end = ender.start() if ender else done
            if any(start < other <= end for other in of_others):
                self._lost(place, "has another message inside it")
            if any(name not in text[start : end if ender else None] for name in _tools_called(conversation[place])):
                self._lost(place, "lacks its tool calls")
            trained[begin:last] = True
            if ender:
                done, anchor = ender.end(), (ender.start(), last - 1)
        return {"tokens": np.array(tokens, np.int32), "trained": trained}

    def _ends_of_texts(self, messages: list[Any], places: list[int], text: str, **how: bool) -> dict[int, int]:
        """By a message's place, where its content ends in `text`. One that the template leaves out isn't there."""
        marked = list(messages)
        for place in places:
            if body := (content := messages[place].get("content") or "").rstrip():
                marked[place] = messages[place] | {"content": f"{body}{_MARK}{place}{_MARK}{content[len(body) :]}"}
        pieces = re.split(rf"{_MARK}(\d+){_MARK}", self._text(marked, **how))
        if "".join(pieces[::2]) != text:
            return {}
        return dict(zip(map(int, pieces[1::2]), np.cumsum(list(map(len, pieces[::2]))).tolist(), strict=False))

    def _span(self, messages: list[Any], place: int, text: str, done: int, end: int | None) -> tuple[int, int]:
        """Where in `text` this turn starts, and up to where it surely goes. The one before it ends at `done`."""
        content = (messages[place].get("content") or "").strip()
        if end is not None:
            start = end - _shared(content[::-1], text[done:end][::-1])
            header = text.rfind(self._header, done, start + len(self._header) - 1) if self._header else -1
            # What the template puts between the prompt and the content, such as empty thoughts, is the model's to say.
            if start < end and header < 0:
                return min(done + len(text[done:start].rstrip()) + self._spaces, start), end
            if start < end:
                start = header + len(self._header)
                return start + len(self._opening) * text.startswith(self._opening, start), end
        elif place and (not content or messages[place].get("tool_calls")):
            prompt = self._text(messages[:place], add_generation_prompt=True)
            if not text.startswith(prompt):  # A template may move the tools, so only the prompt's end is compared.
                here = self._ends_of_texts(messages, [place - 1], text)
                there = self._ends_of_texts(messages[:place], [place - 1], prompt, add_generation_prompt=True)
                prompt = text[: here[place - 1]] + prompt[there[place - 1] :] if here and there else prompt
            for before in filter(text.startswith, (prompt, prompt.removesuffix(self._opening))):
                return len(before), len(before)
        self._lost(place, "can't be found")

    def _lost(self, place: int, fault: str) -> NoReturn:
        raise InputError(
            f"In what the chat template of {self._source} makes of this conversation, the assistant's message {place} "
            f"{fault}, so its tokens can't be marked. Change that message, or give another template."
        )

    def _text(self, messages: Messages, *, add_generation_prompt: bool = False) -> str:
        name = "tool_use" if self._variables.get("tools") and "tool_use" in self._templates else "default"
        template = self._templates[name]
        compiled = _compiled(template)
        for place, role in enumerate(message["role"] for message in messages):
            # Gemma's template has "model" for the assistant, but a message with that role wouldn't be trained.
            if role not in _ROLES and (role == "model" or not re.search(f"[\"']{re.escape(role)}[\"']", template)):
                raise InputError(f"Message {place} has the role {role!r}. Rename it to one of {', '.join(_ROLES)}.")
        given = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            return str(compiled.render({"tools": None, "documents": None} | self._variables | given))
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(f"The chat template of {self._source} fails on this conversation: {error}") from None


def _shared(one: Sequence[Any], other: Sequence[Any]) -> int:
    """How many items both start with."""
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _tools_called(message: Mapping[str, Any]) -> list[str]:
    calls = (call.get("function") or call for call in message.get("tool_calls", ()) if isinstance(call, Mapping))
    return [call["name"] for call in calls if "name" in call]


def _checked(messages: Any) -> list[dict[str, Any]]:
    """The messages, with content in parts joined, and without the empty fields that a table's columns add."""
    is_list = isinstance(messages, Sequence | np.ndarray) and not isinstance(messages, str) and len(messages)
    if not is_list or not all(isinstance(each, Mapping) and isinstance(each.get("role"), str) for each in messages):
        raise InputError(
            f'A conversation is a list of messages like {{"role": "user", "content": "Hi"}}, not {messages!r:.80}. '
            'ShareGPT\'s "from" and "value" must be renamed, and its "human" and "gpt" become "user" and "assistant".'
        )
    checked = [{key: x for key, x in each.items() if x is not None} for each in messages]
    for place, message in enumerate(checked):
        parts = message.get("content", "" if message.get("tool_calls") else None)
        if isinstance(parts, list) and all(isinstance(x, Mapping) and isinstance(x.get("text"), str) for x in parts):
            parts = "".join(part["text"] for part in parts)
        if not isinstance(parts, str):
            raise InputError(f'Message {place} needs a text as its "content", but has {parts!r:.60}.')
        message["content"] = parts
    return checked


@functools.lru_cache(maxsize=16)
def _compiled(template: str) -> Any:
    """A template comes with a download, so it runs in Jinja's sandbox, with what transformers gives it."""
    sandbox = import_extra("jinja2.sandbox", "hub", "A chat template")

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals |= {"raise_exception": refuse, "strftime_now": lambda form: _TODAY.strftime(form)}
    # transformers' tags around the assistant's text become a block that does nothing.
    plain = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", template)
    try:
        return environment.from_string(plain)
    except Exception as error:
        raise InputError(f"The chat template is no Jinja template that can be read: {error}") from None
