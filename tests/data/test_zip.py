import numpy as np
import pytest

import jaxpar
from jaxpar import InputError
from jaxpar.data import mix, shards
from tests.data.files import ids_of, trainer, write_jsonl, write_shards


def pairs(first, second, count=3):
    zipped = jaxpar.data.zip({"z": first, "a": second}, counts={"a": count})
    return jaxpar.data.map(zipped, lambda pair, _: {"id": np.r_[pair["z"]["id"], pair["a"]["id"]].astype(np.int32)})


def epoch_of(data, epoch=0, **options):
    batches = trainer(**options).batches(data, epoch=epoch)
    return np.concatenate([np.asarray(batch["id"])[np.asarray(batch.valid)] for batch in batches])


def test_the_first_source_sets_the_length_and_the_others_repeat_each_shuffled_on_its_own():
    data = pairs({"id": np.arange(10)}, {"id": np.arange(45)})
    rows = np.array([epoch_of(data, epoch) for epoch in range(3)])
    assert len(data) == 10 and (np.sort(rows[..., 0]) == np.arange(10)).all()
    once, again = rows[..., 1:].reshape(2, 45)
    assert sorted(once) == sorted(again) == list(range(45)) and once.tolist() != again.tolist()
    assert epoch_of(data, seed=1)[:, 1:].tolist() != rows[0, :, 1:].tolist()

    same = list(jaxpar.data.zip({"a": range(20), "b": range(20), "c": range(20)}))
    assert len({tuple(example[name] for example in same) for name in "abc"}) == 3
    assert trainer(devices=3).predict(data, lambda _, batch: batch["id"]).tolist() == [x["id"].tolist() for x in data]


def test_every_example_draws_its_own_random_numbers_and_text_survives():
    drawn = jaxpar.data.map([0], lambda _, rng: {"id": rng.integers(2**31), "text": b"x\0"})
    assert len(np.unique([epoch_of(pairs(drawn, drawn), epoch) for epoch in range(5)])) == 20
    assert jaxpar.data.zip({"a": drawn, "b": drawn}, {"b": 2})[0]["b"]["text"].tolist() == [b"x\0"] * 2


def test_shards_give_one_result_with_any_workers_and_devices_and_resume(tmp_path, processes):
    folders = [write_shards(tmp_path / name, "jsonl", counts) for name, counts in (("z", [20, 9]), ("a", [150, 70]))]

    def data(count=3):
        noisy = jaxpar.data.map(ids_of(shards(folders[1])), lambda x, rng: {"id": x["id"] + 1000 * rng.integers(9)})
        return pairs(ids_of(shards(folders[0])), noisy, count)

    expected = epoch_of(data(), 1, workers=0)
    assert len(set(expected[:, 1:].ravel() % 1000)) == 87
    for options in ({"workers": 3, "devices": 4}, {"workers": processes, "devices": 3, "strategy": "pmap"}):
        np.testing.assert_array_equal(epoch_of(data(), 1, **options), expected)

    (whole := trainer()).fit(data(), steps=11)
    for steps in (6, 11):
        (resumed := trainer(out=tmp_path / "run")).fit(data(), steps=steps)
    assert resumed.model["w"] == whole.model["w"]
    with pytest.raises(InputError, match="counts of zip"):
        trainer(out=tmp_path / "run").fit(data(2), steps=12)


def test_an_unreadable_partner_is_named(tmp_path):
    write_jsonl(path := tmp_path / "a.jsonl", [{"id": 1}, "torn"])
    with pytest.raises(InputError, match=r"in 'a'.*a.jsonl, line 2"):
        trainer().evaluate(pairs([{"id": 0}], shards(path)))


@pytest.mark.parametrize(
    ("sources", "counts", "message"),
    [
        ([[1], [2]], None, "takes dicts"),
        ({"a": [1], "b": iter([1])}, None, "'b' is a mixture or an iterable"),
        ({"a": mix([[1]], [1]), "b": [1]}, None, "'a' is a mixture or an iterable"),
        ({"a": [1], "b": []}, None, "'b' of zip is empty"),
        ({"a": [1], "b": [1]}, {"c": 2}, "Unknown source in counts 'c'"),
        ({"a": [1], "b": [1]}, {"b": 0}, "at least 1"),
        ({"a": [1], "b": [1]}, {"b": 10**9}, "at most"),
        ({"a": [1], "b": [1]}, {"a": 2}, "Put another first"),
        ({"a": [1], "b": [[1], [1, 2]]}, {"b": 2}, "can't stack the examples of 'b'"),
    ],
)
def test_misuse(sources, counts, message):
    with pytest.raises(InputError, match=message):
        trainer().evaluate(jaxpar.data.zip(sources, counts=counts))
