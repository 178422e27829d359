import csv
import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxpar
from jaxpar import InputError
from jaxpar.data import mix, pack, shards
from tests.data.files import first_steps, ids_of, records, steps_of, trainer, write_jsonl, write_shards


def pieces_of(rows):
    """Each segment's tokens, after checking the row's form."""
    for row in rows:
        for segment in range(1, row["segments"].max() + 1):
            [places] = np.nonzero(row["segments"] == segment)
            assert row["positions"][places].tolist() == (places - places[0]).tolist() == list(range(len(places)))
            yield tuple(row["tokens"][places].tolist())
        assert not row["tokens"][row["segments"] == 0].any()


def test_shares_are_exact_and_each_source_repeats_on_its_own(tmp_path):
    on_disk = ids_of(shards(write_shards(tmp_path, "jsonl", [400, 300], first=1000)))
    in_memory, tiny = {"id": np.arange(2000, 2090)}, [{"id": 3000 + n} for n in range(3)]
    mixture = mix([on_disk, mix([in_memory, tiny], [3, 1]), [{"id": 0}], []], [0.6, 0.4, 0, 0])
    steps = np.array(first_steps(mixture, 100, batch_size=100))
    for source, size, share in ((1, 700, 60), (2, 90, 30), (3, 3, 10)):
        assert (abs((steps // 1000 == source).sum(1) - share) <= 1).all()
        for end in (3, 17, 100):
            counts = Counter(steps[:end][steps[:end] // 1000 == source].tolist())
            assert max(counts.values()) - (min(counts.values()) if len(counts) == size else 0) <= 1
    assert [each["id"] for each in itertools.islice(mixture, 9)] == np.ravel(
        first_steps(mixture, 9, batch_size=1)
    ).tolist()
    assert set(steps[0]) != set(steps[35]) and steps[:2].tolist() != first_steps(mixture, 2, batch_size=100, seed=1)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda a: mix([a, a], [1]), "one weight for each"),
        (lambda a: mix([a, a], [1, -1]), "at least 0"),
        (lambda a: mix([a, a], [0, float("nan")]), "finite"),
        (lambda a: trainer().fit(mix([a, iter(a)], [1, 1]), steps=1), "Source 1 .* read only once"),
        (lambda a: trainer().evaluate(mix([a, iter(a)], [1, 1])), "one by one"),
        (lambda a: trainer().fit(mix([a, iter(a)], [1, 1]), epochs=1), "Pass steps="),
        (lambda a: pack(a, 10**12), "at most 16,777,216 tokens"),
        (lambda a: pack(iter(a), 8, measure=True), "can't measure an iterable"),
        (lambda a: trainer(batch_size=10**9).fit(a, steps=1), "batch_size=1,000,000,000 is too large.* pass 1"),
        (lambda a: trainer().evaluate(iter(a), batch_size=10**9), "too large"),
        (lambda a: trainer().fit(mix([a, []], [1, 1]), steps=1), "Source 1 of the mixture is empty"),
        (lambda a: trainer().fit(mix([a], [1]), epochs=1), "Pass steps="),
        (lambda a: trainer().evaluate(mix([a], [1])), "one by one"),
        (lambda a: trainer().fit(mix([a], [1]), steps=1, sampler=lambda *_: [[0]]), "sampler needs"),
        (lambda a: trainer().fit(a, steps=1, val=mix([a], [1])), "can't be val"),
        (lambda a: len(pack(a, 8)), "needs the field 'tokens'"),
        (lambda a: len(pack([{"tokens": "text"}], 8)), "Tokenise it first"),
        (lambda a: len(pack(jaxpar.data.map(a, lambda x, _: 1 / 0), 8)), "ZeroDivisionError"),
        (lambda a: pack([[2**40]], 8)[0], "int32"),
        (lambda a: trainer().fit(pack([{"tokens": []}], 8), steps=1), "empty"),
    ],
)
def test_misuse(use, message):
    with pytest.raises(InputError, match=message):
        use([{"id": 1}])


@settings(max_examples=25)
@given(lengths=st.lists(st.integers(0, 40), max_size=200), length=st.integers(1, 24), streamed=st.booleans())
def test_packing_loses_no_token_and_cuts_only_what_is_too_long(lengths, length, streamed):
    ends = np.cumsum([1, *lengths]).tolist()
    documents = [{"tokens": list(range(start, stop))} for start, stop in itertools.pairwise(ends)]
    rows = list(pack(iter(documents) if streamed else documents, length))
    expected = [tuple(d["tokens"][n : n + length]) for d in documents for n in range(0, len(d["tokens"]), length)]
    assert sorted(pieces_of(rows)) == expected
    assert all(array.shape == (length,) and array.dtype == np.int32 for row in rows for array in row.values())


def test_packed_shards_fill_their_rows_and_count_each_token_once(tmp_path):
    packed = pack(shards(write_shards(tmp_path, "parquet", [900, 0, 2000])), 32)
    tokens = np.concatenate([record["tokens"] for record in records(0, 2900)])
    assert len(tokens) / (32 * len(packed)) > 0.98
    assert trainer("tokens", devices=3, batch_size=50).evaluate(packed)["total"] == tokens.sum()
    shuffled = np.concatenate(steps_of(trainer(batch_size=50).batches(packed), "tokens")).ravel()
    np.testing.assert_array_equal(np.sort(shuffled[shuffled > 0]), tokens)


def test_further_fields_stay_with_their_tokens():
    documents = [{"ids": [n] * n, "weight": [n / 2] * n, "name": "x"} for n in range(1, 12)]
    for row in pack(documents, 8, field=["ids", "weight"]):
        assert set(row) == {"ids", "weight", "segments", "positions"} and (row["weight"] == row["ids"] / 2).all()


def test_a_packed_mixture_keeps_the_shares_of_documents():
    short, long = [{"tokens": [1] * 3}] * 500, [{"tokens": [2] * 12}] * 300
    rows = np.array(first_steps(pack(mix([short, long], [3, 1]), 24), 20, "tokens", batch_size=100))
    assert (rows == 1).sum() / 3 / ((rows == 2).sum() / 12) == pytest.approx(3, rel=0.01)


def test_a_long_document_is_read_once_for_all_its_rows():
    reads = []
    packed = pack(jaxpar.data.map([0], lambda *_: reads.append(1) or np.arange(5000)), 10)
    assert len(list(packed)) == 500 and len(reads) <= 3


def test_a_loosened_filter_gives_its_documents_back(tmp_path):
    write_jsonl(path := tmp_path / "a.jsonl", [{"id": number} for number in range(100)])
    for left_out, stub, total in [(range(25, 75), 0, 500), (range(40, 50), 1, 910), ((), 0, 1000)]:
        lengths = [stub if number in left_out else 10 for number in range(100)]
        packed = pack(jaxpar.data.map(shards(path), lambda record, _, n=lengths: [1] * n[record["id"]]), 20)
        assert len(packed) == -(-total // 20) and sum(row["tokens"].sum() for row in packed) == total
    lengths[50] = 3
    with pytest.raises(InputError, match="Document 50 has 3 tokens, but had 10"):
        list(packed)


def numbered(count, reads=None):
    """Document n is the token n + 1, from 1 to 7 times."""
    return jaxpar.data.map(range(count), lambda n, _: (reads is None or reads.append(n), [n + 1] * (1 + n % 7))[1])


@pytest.mark.parametrize(
    "packed",
    [
        lambda documents: jaxpar.data.map(pack(documents, 16), lambda row, _: row),
        lambda documents: mix([pack(documents, 16), pack(numbered(9), 16)], [1, 1]),
        lambda documents: jaxpar.data.map(pack(mix([documents, numbered(9)], [1, 1]), 16), lambda row, _: row),
    ],
)
def test_a_large_pack_gives_its_first_step_at_once(packed, tmp_path):
    trainer("tokens", out=tmp_path).fit(packed(numbered(10**9, reads := [])), steps=1)
    assert 0 < len(reads) < 1500


def test_a_streamed_pack_gives_each_token_once_with_any_workers_and_resumes(tmp_path, processes):
    write_jsonl(path := tmp_path / "a.jsonl", [*records(0, 700), "torn", *records(700, 1400)])
    options = {"batch_size": 100, "tolerance": jaxpar.Tolerance(unreadable_examples=9)}

    def data():
        return pack(shards(path), 16, measure=False)

    first, second = (steps_of(trainer(**options).batches(data(), epoch=n), "tokens") for n in (0, 1))
    for tokens in (np.concatenate(first), np.concatenate(second)):
        assert sorted(tokens[tokens > 0]) == [token for record in records(0, 1400) for token in record["tokens"]]
        assert (tokens > 0).mean() > 0.97
    assert {*map(tuple, first[0])} != {*map(tuple, second[0])}
    for more in ({"workers": 3, "devices": 4}, {"workers": processes}):
        assert steps_of(trainer(**options, **more).batches(data()), "tokens") == first

    (whole := trainer("tokens", **options)).fit(data(), steps=16)
    for steps in (6, 16):
        (resumed := trainer("tokens", out=tmp_path / "run", **options)).fit(data(), steps=steps)
    assert resumed.model["w"] == whole.model["w"] and "a.jsonl, line 701" in next(iter(whole.unreadable.values()))


def test_a_run_that_began_on_measured_rows_keeps_them(tmp_path):
    """The rows and the packing's digest are those that the release d2ecdc5 gave."""
    documents = [[n + 1] * (1 + n % 7) for n in range(10_001)]
    trainer("tokens", out=tmp_path).fit(pack(documents, 16, measure=True), steps=2)
    assert jaxpar.read_config(tmp_path)["settings"]["files"] == {"the packing": "16 39c389d5f6f7cfc5"}
    [step] = first_steps(pack(documents, 16), 1, "tokens", out=tmp_path)
    assert [row[0] for row in step] == [2289, 272, 5977, 4967, 6687, 1589, 9821, 9432]
    assert trainer("tokens", out=tmp_path).fit(pack(documents, 16), steps=3)


def test_a_random_map_before_pack_is_warned_of(caplog):
    assert len(pack(jaxpar.data.map(range(50), lambda _, rng: [1] * rng.integers(1, 9)), 8)[0]["tokens"]) == 8
    assert "same random numbers in every epoch" in caplog.text


def test_an_unreadable_document_costs_only_itself(tmp_path):
    write_jsonl(path := tmp_path / "a.jsonl", [*records(0, 30), "torn", *records(30, 60)])
    tolerant = trainer("tokens", tolerance=jaxpar.Tolerance(unreadable_examples=1))
    assert tolerant.evaluate(pack(shards(path), 32))["total"] == sum(sum(each["tokens"]) for each in records(0, 60))
    assert "a.jsonl, line 31" in next(iter(tolerant.unreadable.values()))


def test_a_packed_mixture_gives_the_same_rows_with_any_workers_and_devices_and_resumes(tmp_path, processes):
    sources = [shards(write_shards(tmp_path / name, name, [300, 200])) for name in ("parquet", "jsonl")]

    def data(weights=(2, 1, 1)):
        packed = pack(mix([*sources, records(0, 40)], weights), 16)
        return jaxpar.data.map(packed, lambda row, rng: {"tokens": row["tokens"] + rng.integers(9)})

    expected = first_steps(data(), 30, "tokens", workers=0, batch_size=10)
    for options in ({"workers": 3, "devices": 4}, {"workers": processes, "devices": 3, "strategy": "pmap"}):
        assert first_steps(data(), 30, "tokens", batch_size=10, **options) == expected

    whole = trainer("tokens")
    whole.fit(data(), steps=20)
    trainer("tokens", out=tmp_path / "run").fit(data(), steps=7)
    with pytest.raises(InputError, match="the mixture's weights"):
        trainer("tokens", out=tmp_path / "run").fit(data([1, 1, 1]), steps=20)
    resumed = trainer("tokens", out=tmp_path / "run", workers=processes)
    resumed.fit(data(), steps=20)
    assert resumed.model["w"] == whole.model["w"]


@pytest.mark.external
def test_packing_fills_98_percent_on_sst2(real_data):
    from jaxpar.models import load_tokenizer

    tokenizer = load_tokenizer("distilbert/distilgpt2")
    for name in ("train.tsv", "dev.tsv"):
        with (real_data / "sst2" / "SST-2" / name).open(encoding="utf-8") as file:
            texts = [row["sentence"] for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]
        documents = [each.ids for each in tokenizer.encode_batch(texts)]
        rows = list(pack(documents, 128))
        assert sorted(pieces_of(rows)) == sorted(map(tuple, documents))
        assert np.mean([row["segments"] > 0 for row in rows]) >= 0.98
