"""From files to tokens and class numbers. No model runs here."""

import json
import os

import numpy as np
import pytest

import jaxpar
from experiments.text import cache
from experiments.text.columns import Chosen, labelled_columns, unlabelled_columns
from experiments.text.data import find_files
from experiments.text.experiment import Text
from experiments.text.settings import TextSettings
from tests.experiments.text.files import VOCABULARY, distilbert, reviews, write_tsv

SINGLE = [(["good film"], "1"), (["NA"], "0"), ([""], "1")]
PAIR = [(["good film", "fine"], "1"), (["bad", "very dull"], "0")]


@pytest.fixture
def weights(tmp_path):
    return distilbert(tmp_path / "model")


def written(tmp_path, contents, name="table.csv"):
    (tmp_path / name).write_text(contents, encoding="utf-8")
    return tmp_path / name


def experiment(data, weights, **settings):
    return Text(TextSettings(data=str(data), weights=str(weights), **settings))


def words(example):
    return " ".join(VOCABULARY[token] for token in example.ids)


@pytest.mark.parametrize(
    ("contents", "chosen", "expected"),
    [
        ("good film\t1\nNA\t0\n\t1", {}, SINGLE),
        ("1\tgood film\n0\tNA\n1\t", {}, SINGLE),
        ("Label;idx;Sentence\n1.0;0;good film\n0,0;1;NA\n1.00e+00;2;", {}, SINGLE),
        (",body,label\n0,good film,1\n1,NA,0\n2,,1", {"text": "body"}, SINGLE),
        ("good film\tyes\nbad\tyes", {}, [(["good film"], "yes"), (["bad"], "yes")]),
        ("good film\tyes\nbad\tno", {"label": "2"}, [(["good film"], "yes"), (["bad"], "no")]),
        ("text,category,label\ngood film,a,1\nNA,b,0\n,c,1", {}, SINGLE),
        ("body,stars\ngood film,1\nNA,0\n,1", {"text": "body", "label": "stars"}, SINGLE),
        ("My export\n,Stars (1-5),Body\n0,1,good film\n1,0,NA\n2,1,", {"text": "body", "label": "2"}, SINGLE),
        (",0,1\n0,good film,1\n1,NA,0\n2,,1", {}, SINGLE),
        ("0,1\ngood film,1\nNA,0\n,1", {}, SINGLE),
        ('"text" "label"\n"1" "good film" 1\n"2" "NA" 0\n"3" "" 1', {}, SINGLE),
        ('"text"\t"label"\n"1"\t"good film"\t1\n"2"\t"NA"\t0\n"3"\t""\t1', {}, SINGLE),
        ('"";"V1";"V2"\n"1";"good film";1\n"2";"NA";0\n"3";"";1', {}, SINGLE),
        ("review,liked\ngood film,1\nNA,0\n,1", {"label": "liked"}, SINGLE),
        ("a,b,c\nx,1,good film\nx,0,NA\nx,1,", {"text": "C", "label": "b"}, SINGLE),
        ("7,good film,1\n8,NA,0\n9,,1", {"text": "2", "label": "3"}, SINGLE),
        ('{"text":"good film","label":1}\n{"label":0.0,"text":"NA"}\n{"text":"","label":"1"}', {}, SINGLE),
        (
            '{"text":1984,"label":true}\n{"text":"a\\ud83d","label":"TRUE"}',
            {},
            [(["1984"], "true"), (["a\ufffd"], "true")],
        ),
        ("good film\tfine\t1\nbad\tvery dull\t0", {}, PAIR),
        ("index,sentence2,sentence1,label1,gold_label\n0,fine,good film,x,1\n1,very dull,bad,x,0", {}, PAIR),
        ("Quality,#1 ID,#1 String,#2 String\n1,5,good film,fine\n0,6,bad,very dull", {}, PAIR),
        ("q,a,label\ngood film,fine,1\nbad,very dull,0", {"text": "q", "pair": "a"}, PAIR),
    ],
)
def test_the_texts_and_the_label_are_found(tmp_path, contents, chosen, expected):
    columns = labelled_columns(written(tmp_path, contents), Chosen(**chosen))
    assert [(texts, label) for _, texts, label in columns.examples()] == expected


@pytest.mark.parametrize(
    ("contents", "name"),
    [
        ("good, fun\nbad, dull\n", "lines.txt"),
        ('"good, fun"\n"bad, dull"\n', "quoted.csv"),
        ("index\tsentence\n0\tgood, fun\n1\tbad, dull\n", "glue.tsv"),
        ("good, fun\t1\nbad, dull\t0\n", "labelled.tsv"),
        ('label,text\n,"good, fun"\n,"bad, dull"\n', "unfilled.csv"),
    ],
)
def test_prediction_needs_no_labels(tmp_path, contents, name):
    columns = unlabelled_columns(written(tmp_path, contents, name), Chosen(), pairs=False)
    assert [texts for _, texts, _ in columns.examples()] == [["good, fun"], ["bad, dull"]]


@pytest.mark.parametrize(
    ("contents", "settings", "message"),
    [
        ("7,good,1\n8,bad,0\n9,bad,0", {}, "which column .* holds the label"),
        ("review,year\ngood,1999\nbad,2001", {}, "holds the label.*'year'.*--label-column"),
        ("source,label\nweb,1\nbook,0", {}, "holds the text.*'source'.*--text-column"),
        ("text,category,sentiment\ngood,film,1\nbad,book,0", {}, "holds the label"),
        ("good\tyes\nbad\tno", {}, "holds the label"),
        ("a\tyes\tok\nb\tno\tok\nc\tyes\tok\nd\tno\tok", {}, "holds the label"),
        ("text,label\nwords,polarity\ngood,yes\nbad,no", {}, "first row, line 2 .* If it holds units"),
        ("text,stars,year\ngood,5,1999\nbad,1,2001", {}, "holds the label.*'stars', 'year'.*--label-column"),
        ("good\nbad", {}, "holds the label: it has 1 column"),
        ("text,label\ngood,1\nbad,0", {"label_column": "y"}, "--label-column is y"),
        ("text,label\n" + "good,1\nbad,0\n" * 3 + "Total,3", {}, "'3' in line 8 .* a total, not a class"),
        ("text,label\n" + "good,5\nbad,1\n" * 3 + ",18", {}, "'18' in line 8 .* a total"),
        ("text,label\n" + "good,5\nbad,1\n" * 3 + "6 reviews,18", {}, "a total"),
        ("text,label\n" + "good,yes\nbad,no\n" * 3 + "Total:,6", {}, "a total"),
        ("body,title,stars\ngood,a,1\nbad,b,0", {}, "line 1 .* If that line is a header.*--text-column"),
        ("foo,bar\n" + "good,yes\nbad,no\n" * 3, {}, "If that line is a header"),
        ("text,label\ngood,1\nbad, \nfine,0", {}, "label in line 3 .* is empty"),
        ('{"text":"good","label":1}\n{"text":"bad"}', {}, '"label" is missing or null in line 2'),
        ("text,label\n", {}, "no example"),
        ("text,label\ngood,1\nbad,1.0", {}, "needs two classes"),
        ("text,label\n" + "".join(f"good,0.{n}1\n" for n in range(30)), {}, "30 different labels in 30"),
        ("text,label\ngood,1\nbad,0", {"max_length": 25}, "reads at most 24"),
    ],
)
def test_refusals(tmp_path, weights, contents, settings, message):
    with pytest.raises(jaxpar.InputError, match=message):
        experiment(written(tmp_path, contents), weights, **settings)


def test_validation_labels_get_the_training_numbers_and_an_unseen_one_is_refused(tmp_path, weights):
    write_tsv(tmp_path / "data/train.tsv", [("bad", 10), ("good", 2), ("fine", "1.0")])
    write_tsv(tmp_path / "data/dev.tsv", [("good", "2.0"), ("bad", 10)])
    text = experiment(tmp_path / "data", weights)
    assert text.facts["classes"] == ["1", "2", "10"]
    assert [text.test_data()[row].label for row in range(2)] == [1, 2]

    write_tsv(tmp_path / "data/dev.tsv", [("good", 2), ("bad", 0)])
    with pytest.raises(jaxpar.InputError, match=r"label '0' in line 3 of .*dev\.tsv"):
        experiment(tmp_path / "data", weights).val_data()


@pytest.mark.parametrize(
    ("labels", "classes", "kept"),
    [(["no", "yes"], ["yes", "no"], True), ([1, 0], ["0", "1"], True), (["b", "a"], ["a", "b"], False)],
)
def test_a_pretrained_head_is_kept_only_for_its_own_classes(tmp_path, labels, classes, kept):
    data = write_tsv(tmp_path / "a.tsv", [("good", label) for label in labels])
    facts = experiment(data, distilbert(tmp_path / "model", ["YES", "NO"])).facts
    assert (facts["classes"], facts["pretrained_head"]) == (classes, kept)


def test_a_pair_is_marked_and_its_longer_text_is_cut_first(tmp_path, weights):
    rows = [("Goods", "the film is very very dull", "a"), ("x", "", "b")]
    for split in ("train", "dev"):
        write_tsv(tmp_path / f"data/{split}.tsv", rows, ("premise", "hypothesis", "label"))

    first, second = map(experiment(tmp_path / "data", weights, max_length=8).test_data().__getitem__, (0, 1))

    assert (words(first), first.first_length) == ("[CLS] good ##s [SEP] the film is [SEP]", 4)
    assert (words(second), second.first_length) == ("[CLS] [UNK] [SEP] [SEP]", 3)

    write_tsv(tmp_path / "data/dev.tsv", [("good", "a")])
    with pytest.raises(jaxpar.InputError, match="has single texts, but the training data has pairs"):
        experiment(tmp_path / "data", weights).val_data()


def test_the_cache_is_built_once_and_notices_a_changed_file_or_tokenizer(tmp_path, weights, monkeypatch):
    builds, build = [], cache._build
    monkeypatch.setattr(cache, "_build", lambda *arguments: builds.append(1) or build(*arguments))
    data = write_tsv(tmp_path / "a.tsv", [("Good film", 1), ("bad", 0)])

    def first_example(**settings):
        tokenised = experiment(data, weights, **settings).splits["train"]
        assert isinstance(tokenised.ids.base, np.memmap)
        return [VOCABULARY[token] for token in tokenised.ids[1:3]], len(builds)

    assert first_example() == first_example() == (["good", "film"], 1)
    before = data.stat()
    data.write_text(data.read_text().replace("Good", "Fine"))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert first_example() == (["fine", "film"], 2)
    (weights / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": False}))
    assert first_example() == (["[UNK]", "film"], 3)
    assert first_example(max_length=5)[1] == 4


def test_a_glue_folder_is_found_and_its_unlabelled_test_set_is_not_scored(tmp_path, weights, caplog):
    folder = tmp_path / "glue/MNLI"
    for name, count in (("train", 6), ("dev_matched", 4), ("dev_mismatched", 2), ("._dev", 2)):
        write_tsv(folder / f"{name}.tsv", reviews(count))
    write_tsv(folder / "test_matched.tsv", [(0, "x", "good")], ("index", "keyword", "sentence"))

    assert [file.stem for file in find_files(folder.parent).values()] == ["train", "dev_matched", "test_matched"]
    assert len(experiment(folder.parent, weights).test_data()) == 4
    assert ": MNLI/dev_mismatched.tsv." in caplog.text


def test_labels_that_look_like_slips_are_pointed_out(tmp_path, weights, caplog):
    with pytest.raises(jaxpar.InputError, match=r"differ only in letter case \(see line 6"):
        experiment(write_tsv(tmp_path / "case.tsv", [*reviews(4), ("good", "Positive")]), weights)
    experiment(write_tsv(tmp_path / "all.tsv", [*reviews(4), ("good", "postive")]), weights)
    assert "only one example has the label 'postive' (see line 6)" in caplog.text


def test_the_encoding_flag_is_obeyed_and_keys_the_cache(tmp_path, weights):
    (tmp_path / "a.csv").write_bytes("text,label\ngood,żart\nbad,nuda\n".encode("cp1250"))
    assert experiment(tmp_path / "a.csv", weights, encoding="cp1252").facts["classes"] == ["nuda", "¿art"]
    assert experiment(tmp_path / "a.csv", weights, encoding="cp1250").facts["classes"] == ["nuda", "żart"]


def test_a_lone_file_has_a_tenth_held_out(tmp_path, weights):
    text = experiment(write_tsv(tmp_path / "all.tsv", reviews(40)), weights)
    assert (len(text.train_data()), len(text.test_data())) == (36, 4)


def test_the_examples_that_are_cut_are_counted_but_not_those_that_just_fit(tmp_path, weights, caplog):
    data = write_tsv(tmp_path / "a.tsv", [("good " * count, count % 2) for count in (2, 3, 4, 9)])
    with caplog.at_level("INFO", "jaxpar.experiments"):
        assert list(experiment(data, weights, max_length=5).splits["train"].rows["length"]) == [4, 5, 5, 5]
    assert "2 of the 4 examples" in caplog.text
