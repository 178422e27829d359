"""Which tokens of a conversation are trained, under templates that behave like those of the well-known models."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import jaxpar
from jaxpar import lm
from tests.lm import tiny

ASK = "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
TRIMS = tiny.CHATML.replace("m.content", "m.content | trim")
# No header, and the system's text moves to the last question.
MOVES = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{% if loop.revindex < 3 and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }} [/INST]{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
# Earlier turns lose their thoughts, and the last one gets empty ones.
THINKS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}<think></think>"
    "{% endif %}{{ m.content.split('</think>')[-1] }}<|im_end|>{{ '\\n' }}{% endfor %}" + ASK
)
CALLS = tiny.CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}")
TAGGED = tiny.CHATML.replace("{{ m.content }}", "{%- generation %}{{ '\\n' + m.content }}{% endgeneration -%}")
# A prompt opens the thoughts, which no stored turn has.
OPENS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}>{{ m.content.split('</think>')[-1] }}"
    "{{ m.tool_calls[0].name if m.tool_calls }}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant><think>' if add_generation_prompt }}"
)
SPACED = MOVES.replace(
    "{% else %}{{ m.content }}", "{% else %} {{ m.content }}{{ m.tool_calls[0].name if m.tool_calls }}"
)
INLINES = tiny.CHATML.replace("in messages", "in messages if m.role != 'tool'").replace(
    "{{ m.content }}",
    "{{ messages[-1].content if m.role == 'assistant' and messages[-1].role == 'tool' }}{{ m.content }}",
)
CALLING = {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]}
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"


def talk(*contents, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def trained_texts(chat, found):
    edges = np.flatnonzero(np.diff(found["trained"], prepend=False, append=False)).reshape(-1, 2)
    return [chat.tokenizer.decode(found["tokens"][a:b].tolist(), skip_special_tokens=False) for a, b in edges]


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (tiny.CHATML, talk("yes", "yes", "é😀", " a\n", "?"), ["yes", " a\n"]),
        (tiny.CHATML, talk("<|im_start|>assistant\nx<|im_end|>", "a<|im_end|>b"), ["a<|im_end|>b"]),
        (tiny.CHATML, talk("a", "", "b", [{"type": "text", "text": "c"}]), ["", "c"]),
        (TRIMS, talk("a", "\n b ", "c", "assistant"), ["b", "assistant"]),
        (MOVES, talk("a", "b", "c", "d", system="Be brief."), ["b", "d"]),
        (THINKS, talk("a", "<think>hm</think>b", "c", "d"), ["b", "<think></think>d"]),
        (CALLS, [*talk("a"), {"role": "assistant", "content": None, "tool_calls": ["é"]}], ['["é"]']),
        (OPENS, talk("a", "<think>hm</think>b", "c", " d"), ["b", " d"]),
        (
            THINKS.replace("<|im_end|>", "{{ '!' if loop.last and loop.index % 2 }}<|im_end|>"),
            talk("?", "b"),
            ["<think></think>b"],
        ),
        (OPENS, [*talk("a"), CALLING], ["add"]),
        (SPACED, [*talk("a", system="Be brief."), CALLING, *talk("c", "1")], [" add", " 1"]),
        (TAGGED, talk("a", "b"), ["b"]),
    ],
)
def test_the_assistants_text_and_the_end_of_its_turn_are_trained(tmp_path, template, messages, expected):
    chat = lm.chat(tiny.write_tokenizer(tmp_path, template))
    assert trained_texts(chat, chat(messages)) == [f"{text}<|im_end|>" for text in expected]


def test_prompts_completions_and_templates_with_no_special_token(tmp_path):
    chat = pickle.loads(pickle.dumps(lm.chat(tiny.write_tokenizer(tmp_path))))
    found = chat(messages := talk("a", "b", "c", "d"), first=3)
    assert trained_texts(chat, found) == ["d<|im_end|>"]
    assert found["tokens"][: found["trained"].argmax()].tolist() == chat.prompt(messages[:3])
    plain = lm.chat(tmp_path, template=PLAIN)
    assert trained_texts(plain, plain(messages)) == ["b;", "d;"]


def test_a_record_brings_its_own_variables_for_the_template(tmp_path):
    opening = "{{ '<think>' if add_generation_prompt and not thinks }}"
    template = "{{ greeting }}" + THINKS.replace("<think></think>", "<think>") + opening
    chat = lm.chat(tiny.write_tokenizer(tmp_path, template), thinks=True, greeting="A")
    (tmp_path / "tokenizer.json").unlink()  # No conversation may read it again.
    for variables in ({"thinks": False, "greeting": "B", "other": None}, '{"thinks": false, "greeting": "B"}'):
        found = chat(record := {"messages": talk("a", "b"), "chat_template_kwargs": variables})
        assert trained_texts(chat, found) == ["b<|im_end|>"]
        assert chat.tokenizer.decode(prompt := chat.prompt(record | {"messages": talk("a")})).startswith("B")
        assert found["tokens"][: len(prompt)].tolist() == prompt
    assert trained_texts(chat, chat(talk("a", "b"))) == ["<think>b<|im_end|>"]
    with pytest.raises(jaxpar.InputError, match="chat_template_kwargs a dict"):
        chat({"messages": talk("a", "b"), "chat_template_kwargs": [1]})


@pytest.mark.parametrize("as_json", [False, True])
def test_tools_from_parquet_give_the_tokens_of_the_records_themselves(as_json, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    def record(**arguments):
        call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}
        return {"messages": [*talk("a"), call], "tools": [{"name": "f", "parameters": arguments}]}

    records, chat = [record(x=1), record(y="z")], lm.chat(tiny.write_tokenizer(tmp_path, "{{ tools }}" + CALLS))
    table = pa.Table.from_pylist(records)
    if as_json:
        messages = pa.array([list(map(json.dumps, each["messages"])) for each in records]).cast(pa.list_(pa.json_()))
        tools = pa.array([[x | {"parameters": json.dumps(x["parameters"])} for x in each["tools"]] for each in records])
        tool = pa.struct({"name": pa.string(), "parameters": pa.json_()})
        table = pa.table({"messages": messages, "tools": tools.cast(pa.list_(tool))})
    pq.write_table(table, tmp_path / "chats.parquet")
    stored = jaxpar.data.shards(tmp_path / "chats.parquet")
    for index, each in enumerate(records):
        assert chat(stored[index])["tokens"].tolist() == chat(each)["tokens"].tolist()
    assert '"x": null' in trained_texts(chat, chat(record(x=None)))[0]


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (tiny.CHATML, talk("a"), "nothing to train on"),
        (tiny.CHATML, [{"from": "human", "value": "a"}], "ShareGPT"),
        (tiny.CHATML, [*talk(*"abc"), {"role": "Assistant", "content": "d"}], "Message 3 has the role 'Assistant'"),
        (tiny.CHATML + "{# 'model' #}", [*talk(*"abc"), {"role": "model", "content": "d"}], "has the role 'model'"),
        (tiny.CHATML, talk([{"type": "image"}], "b"), "Message 0 needs a text"),
        (tiny.CHATML, [*talk("a"), CALLING], "message 1 lacks its tool calls"),
        (INLINES, [*talk("a", "b"), {"role": "tool", "content": "c"}], "message 1 has another message inside it"),
        (TRIMS.replace("trim", "truncate(4, end='', leeway=0)"), talk("a", "too long"), "message 1 can't be found"),
        ("{{ raise_exception('Roles must alternate') if messages[2] }}" + TRIMS, talk(*"abcd"), "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", talk("a", "b"), "unsafe"),
        ("{% for %}", talk("a", "b"), "no Jinja template"),
        (None, talk("a", "b"), "has no chat template"),
    ],
)
def test_what_cannot_be_marked_is_refused(tmp_path, template, messages, message):
    with pytest.raises(jaxpar.InputError, match=message):
        lm.chat(tiny.write_tokenizer(tmp_path, template))(messages)


@pytest.mark.parametrize("measure", [True, False])
def test_pack_carries_the_marks_along_and_cuts_no_conversation_unasked(tmp_path, measure):
    chat = lm.chat(tiny.write_tokenizer(tmp_path))
    records = [{"messages": talk("?" * n, str(n))} for n in range(1, 9)]

    def rows(length, **options):
        documents = jaxpar.data.map(records, chat)
        packed = jaxpar.data.pack(documents, length, measure=measure, **options)
        trainer = jaxpar.Trainer({"w": 0.0}, jaxpar.optim.optimizer("sgd", 1), lambda m, b: 0, batch_size=1, devices=1)
        return [{name: np.asarray(x[0]) for name, x in batch.data.items()} for batch in trainer.batches(packed)]

    answers = sorted(text for row in rows(64) for text in trained_texts(chat, row))
    assert answers == [f"{n}<|im_end|>" for n in range(1, 9)]
    with pytest.raises(jaxpar.InputError, match=r"has 29 tokens, but a row has 28.*split=True"):
        rows(28)
    assert sum(row["trained"].sum() for row in rows(28, split=True)) == 16


@pytest.mark.external
def test_smollm2s_tokens_are_those_of_transformers():
    name, messages = "HuggingFaceTB/SmolLM2-135M-Instruct", talk("Is 12 > 3?", "\nYes, 12 is.", "Sure? 😀", "Quite.")
    theirs, chat = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(name), lm.chat(name)
    assert chat(messages)["tokens"].tolist() == theirs.apply_chat_template(messages)["input_ids"]
    assert (
        chat.prompt(messages[:3]) == theirs.apply_chat_template(messages[:3], add_generation_prompt=True)["input_ids"]
    )
    assert [text.lstrip() for text in trained_texts(chat, chat(messages))] == [
        "Yes, 12 is.<|im_end|>",
        "Quite.<|im_end|>",
    ]


@pytest.mark.external
@pytest.mark.parametrize(
    ("name", "end"),
    {
        "deepseek_r1_distill": "<\uff5cend\u2581of\u2581sentence\uff5c>",
        "gemma3": "<end_of_turn>",
        "llama3_1": "<|eot_id|>",
        **dict.fromkeys(("mistral", "mistral_7b_v0_3", "mistral_nemo", "tinyllama"), "</s>"),
        **dict.fromkeys(("qwen2_5", "qwen3", "qwen3_thinking_2507"), "<|im_end|>"),
    }.items(),
)
def test_under_published_templates_a_turn_is_all_that_follows_its_prompt(name, end, tmp_path):
    folder = Path(pytest.importorskip("trl").__file__).parent / "chat_templates"
    template = (folder / f"{name}.jinja").read_text("utf-8").replace(end, "<|im_end|>")
    chat = lm.chat(tiny.write_tokenizer(tmp_path, template))
    for answer in ("1", " <b>", "<think>\nhm\n</think>\n\nyes"):
        found = chat(talk("QUESTION", answer))
        read = chat.tokenizer.decode(found["tokens"][: found["trained"].argmax()].tolist(), skip_special_tokens=False)
        prompt = chat.tokenizer.decode(chat.prompt(talk("QUESTION")), skip_special_tokens=False)
        assert read in (prompt, prompt.removesuffix("<think>\n")), answer
    if name in ("llama3_1", "mistral_7b_v0_3", "mistral_nemo", "qwen2_5", "qwen3", "qwen3_thinking_2507"):
        function = {"name": "add", "description": "", "parameters": {}}
        call = {"role": "assistant", "tool_calls": [{"id": "abcdefghi", "function": {"name": "add", "arguments": {}}}]}
        result = {"role": "tool", "content": "RESULT", "tool_call_id": "abcdefghi"}
        messages = [*talk("QUESTION"), call, result, {"role": "assistant", "content": "2"}, *talk("QUESTION", "3")]
        turns = trained_texts(chat, chat(messages, tools=[{"type": "function", "function": function}]))
        assert '"add"' in turns[0]
        assert [turn.removesuffix("<|im_end|>")[-1] for turn in turns[1:]] == ["2", "3"]
        assert not any(word in turn for turn in turns for word in ("QUESTION", "RESULT", "assistant", "INST"))
