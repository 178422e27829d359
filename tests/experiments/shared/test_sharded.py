"""Which of a folder's files `text` and `lm` read for which split."""

import json
import logging

import pytest

import jaxpar
from experiments.lm.data import Corpus
from experiments.text.columns import Chosen, open_table
from experiments.text.data import find_tables
from tests.data.files import write_parquet


def write(root, names):
    """Each file's two texts are its own name."""
    for name in names:
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".parquet":
            write_parquet(path, [{"text": path.name}] * 2)
        elif path.suffix == ".jsonl":
            path.write_text(f"{json.dumps({'text': path.name})}\n" * 2)
        else:
            path.write_text("text\n" * (path.suffix == ".csv") + f"{path.name}\n" * 2)


def read_by_lm(root):
    corpus = Corpus(str(root), None)
    return [{document["text"] for document in split} for split in (corpus.train(), corpus.test(None))]


def read_by_text(root):
    found = find_tables(str(root), None)
    return [{row.cells[0] for row in open_table(found[split], Chosen()).rows()} for split in ("train", "test")]


@pytest.mark.parametrize("read", [read_by_lm, read_by_text])
@pytest.mark.parametrize(
    ("train", "test", "left_out"),
    [
        (["train_test_split/train.parquet"], "train_test_split/test.parquet", []),
        (["train_test_split/train.jsonl"], "train_test_split/test.jsonl", []),
        (["train-0.parquet"], "test-0.parquet", ["unsupervised-0.parquet", "README.txt", "LICENSE.txt"]),
        (["train.csv"], "test.parquet", []),
        (["train-0.jsonl", "train-1.jsonl"], "test.jsonl", []),
    ],
)
def test_each_file_goes_to_its_own_split_or_is_named(tmp_path, caplog, read, train, test, left_out):
    write(tmp_path, [*train, test, *left_out])
    with caplog.at_level(logging.INFO, "jaxpar.experiments"):
        assert read(tmp_path) == [{name.split("/")[-1] for name in names} for names in (train, [test])]
    assert all(name in caplog.text for name in left_out)


@pytest.mark.parametrize("read", [read_by_lm, read_by_text])
@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["train.txt", "extra.jsonl"], "extra.jsonl names no split"),
        (["train_test.parquet"], "names the splits test and train"),
        (["test/train-0.parquet"], "names the splits test and train"),
        (["train_a.csv", "train_b.parquet"], "train_a.csv and .*train_b.parquet"),
    ],
)
def test_a_file_of_doubtful_split_is_refused(tmp_path, read, names, cause):
    write(tmp_path, names)
    with pytest.raises(jaxpar.InputError, match=cause):
        read(tmp_path)
