import pytest

import jaxpar
from experiments.text.experiment import Text
from experiments.text.settings import TextSettings
from experiments.text.sharded import Shards
from tests.data.files import write_jsonl, write_parquet
from tests.experiments.text.files import distilbert, reviews, write_tsv


@pytest.mark.parametrize(("suffix", "write"), [("parquet", write_parquet), ("jsonl", write_jsonl)])
def test_shards_give_the_examples_of_a_table(suffix, write, tmp_path):
    splits = {"train-0": reviews(20)[:12], "train-1": reviews(20)[12:], "validation-0": reviews(5, 1)}
    write_tsv(tmp_path / "table/train.tsv", reviews(20))
    write_tsv(tmp_path / "table/dev.tsv", reviews(5, 1))
    (folder := tmp_path / "shards/data").mkdir(parents=True)
    for name, rows in splits.items():
        write(folder / f"{name}.{suffix}", [{"sentence": text, "label": label} for text, label in rows])
    write(folder / f"test-0.{suffix}", [{"sentence": "good", "label": -1}])

    def examples(data, val=None):
        settings = TextSettings(data=str(data), val_data=val and str(val), weights=str(distilbert(tmp_path / "model")))
        experiment = Text(settings)
        sources = experiment.train_data(), experiment.test_data()
        return [[(source[n].ids.tolist(), source[n].label) for n in range(len(source))] for source in sources]

    expected = examples(tmp_path / "table")
    assert examples(tmp_path / "shards") == examples(folder / "train-*", folder / "val*") == expected


def test_bytes_that_are_not_utf8_are_refused(tmp_path):
    write_parquet(tmp_path / "a.parquet", [{"text": text} for text in ("é".encode(), "é".encode("cp1252"))])
    rows = Shards(str(tmp_path / "a.parquet")).table().rows()

    assert next(rows).cells == ["é"]
    with pytest.raises(jaxpar.InputError, match=r"'text' in record 2 of .*a\.parquet is not UTF-8"):
        next(rows)
