"""A change in one example shows in the digests that a run stores, and no change shows as none."""

import numpy as np
import pytest

import jaxpar
from jaxpar.data import mix, pack, quick_fingerprint, shards
from tests.data.files import write_shards


def numbers(change, count=1000):
    return np.arange(count) + change * (np.arange(count) == 301)


def lines(change):
    texts = [{"text": f"line {n:04}"} for n in numbers(change)]
    return jaxpar.data.map(texts, lambda line, _: list(line["text"].encode()))


def token_file(change, folder):
    np.save(folder / f"{change}.npy", numbers(change, 100_000))
    return shards((folder / f"{change}.npy").replace(folder / "a.npy"))[1:]


DATA = {
    "a mixture of arrays": lambda change, _: mix([{"x": numbers(0)}, {"x": numbers(change)}], [1, 1]),
    "a mixture with an iterable": lambda change, _: mix([iter([]), {"x": numbers(change)}], [1, 1]),
    "a zip": lambda change, _: jaxpar.data.zip({"a": [0], "b": numbers(change)}),
    "a column of objects": lambda change, _: {"x": numbers(change).astype(str).astype(object)},
    "lines of equal length": lambda change, _: lines(change),
    "those lines packed": lambda change, _: pack(lines(change), 32),
    "tokens in a file": token_file,
    "a map over shards": lambda change, folder: jaxpar.data.map(
        shards(write_shards(folder, "jsonl", [50])), lambda record, _: record["id"] + change
    ),
}


@pytest.mark.parametrize("kind", DATA)
def test_a_change_shows(kind, tmp_path):
    before, same, changed = (quick_fingerprint(jaxpar.data.as_source(DATA[kind](n, tmp_path))) for n in (0, 0, 1))
    assert before == same and before.keys() == changed.keys() and before != changed


def test_files_that_a_list_names_may_move(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("7")
    one, other = (jaxpar.data.map([str(tmp_path / name)], lambda path, _: int(np.loadtxt(path))) for name in "ab")
    assert quick_fingerprint(one) == quick_fingerprint(other)
