"""Tokenizers from each kind of file. tests/test_install.py runs this again with what a plain install takes."""

import copy
import json
import pickle

import pytest

import jaxpar
from jaxpar.models import load_tokenizer

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "film", "##s", "中", "!"]


@pytest.fixture(params=["vocab.txt", "tokenizer.json"])
def bert(request, tmp_path):
    (tmp_path / "vocab.txt").write_text("\r\n".join(WORDS) + "\r\n", encoding="utf-8")
    if request.param == "tokenizer.json":
        cut = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
        definition = json.loads(load_tokenizer(tmp_path).to_str())
        assert definition["version"] == "1.0"  # Which transformers can read.
        (tmp_path / "tokenizer.json").write_text(json.dumps(definition | {"truncation": cut}))
        (tmp_path / "vocab.txt").unlink()
    return load_tokenizer(tmp_path)


def test_berts_ids(bert):
    assert bert.encode("Góod films中! why").ids == [2, 4, 5, 6, 7, 8, 1, 3]
    assert bert.encode("good [SEP]", add_special_tokens=False).ids == [4, 3]
    pair = bert.encode("good", "film")
    assert (pair.ids, pair.type_ids, len(pair)) == ([2, 4, 3, 5, 3], [0, 0, 0, 1, 1], 5)
    assert bert.decode([2, 4, 5, 6, 3]) == "good films" and bert.decode_batch([[2, 4]], False) == ["[CLS] good"]
    assert bert.get_vocab() == {word: number for number, word in enumerate([*WORDS, "[MASK]"])}
    assert bert.get_vocab_size() == 10
    assert (bert.token_to_id("film"), bert.id_to_token(5), bert.id_to_token(99)) == (5, "film", None)
    assert [bert.num_special_tokens_to_add(is_pair) for is_pair in (False, True)] == [2, 3]


def test_padding_and_truncation_reach_a_copy_but_not_its_original(bert):
    texts, changed = ["good", ("good good good good", "film")], copy.deepcopy(bert)
    changed.enable_padding(pad_id=8)
    changed.enable_truncation(6)
    short, long = pickle.loads(pickle.dumps(changed)).encode_batch(texts)
    assert (short.ids, short.attention_mask, long.ids) == ([2, 4, 3, 8, 8, 8], [1, 1, 1, 0, 0, 0], [2, 4, 4, 3, 5, 3])

    assert list(map(len, bert.encode_batch(texts))) == [3, 8]
    changed.no_padding()
    changed.no_truncation()
    assert list(map(len, changed.encode_batch(texts))) == [3, 8]


def test_gpt2s_two_files(tmp_path):
    (tmp_path / "vocab.json").write_text('{"a": 0, "b": 1, "ab": 2, "\\u0120": 3, "<|endoftext|>": 4}')
    (tmp_path / "merges.txt").write_bytes(b"#version: 0.2\r\na b\r\n")
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("ab a<|endoftext|>").ids == [2, 3, 0, 4] and tokenizer.decode([2, 3, 0, 4]) == "ab a"
    (tmp_path / "tokenizer_config.json").write_text('{"add_prefix_space": true}')
    assert load_tokenizer(tmp_path).encode("b").ids == [3, 1]


def test_the_settings_beside_a_vocabulary_are_applied_or_refused(tmp_path):
    (tmp_path / "added_tokens.json").write_text('{"<b>": 11, "<a>": 10}')
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    (tmp_path / "vocab.txt").write_text("\n".join([*WORDS, "[MASK]"]), encoding="utf-8")
    assert load_tokenizer(tmp_path).encode("Good good<a><b>").ids == [2, 1, 4, 10, 11, 3]

    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertJapaneseTokenizer"}')
    with pytest.raises(jaxpar.InputError, match="is a BertJapaneseTokenizer"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(("name", "content"), [("tokenizer.json", "{"), ("tokenizer.json", "{}"), ("vocab.txt", "a")])
def test_a_damaged_file_is_named(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(jaxpar.InputError, match="damaged"):
        load_tokenizer(tmp_path)


def test_a_file_that_tokenizers_1_wrote_is_read_or_asks_for_that(tmp_path):
    import tokenizers

    model = {"type": "WordLevel", "vocab": {"a": 0, "b": 1}, "unk_token": "a"}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "2.0", "added_tokens": [], "model": model}))
    if tokenizers.__version__.startswith("0."):
        with pytest.raises(jaxpar.InputError, match="pip install 'tokenizers>=1'"):
            load_tokenizer(tmp_path)
    else:
        assert load_tokenizer(tmp_path).encode("b").ids == [1]
