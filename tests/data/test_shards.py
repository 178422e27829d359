"""The order of shards, their index, and reading them from servers."""

import os
import shutil
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxpar
from jaxpar import InputError
from jaxpar.data import shards
from jaxpar.data._loader import Loader
from jaxpar.data._schedules import schedule_for
from jaxpar.data._shards._framed import JsonLines
from jaxpar.data._strands import Blocks, StrandOrder
from jaxpar.parallel._placement import Placement
from tests.data.files import ids_of, plain, records, steps_of, trainer, write_jsonl, write_shards


@settings(max_examples=60)
@given(
    counts=st.lists(st.integers(1, 40), min_size=1, max_size=30),
    strands=st.sampled_from([1, 2, 8, 64]),
    window=st.integers(1, 100),
    seed=st.none() | st.integers(0, 2**32 - 1),
    batch_size=st.integers(1, 70),
)
def test_an_epoch_has_each_record_once_wherever_it_is_entered(counts, strands, window, seed, batch_size):
    blocks, length = Blocks(np.cumsum([0, *counts]), strands, window), sum(counts)
    order, starts = StrandOrder(blocks, seed, 3, batch_size), range(0, length, batch_size)
    steps = [order.between(start, min(start + batch_size, length)) for start in starts]
    assert sorted(np.concatenate(steps)) == list(range(length))
    np.testing.assert_array_equal(StrandOrder(blocks, seed, 3, batch_size).between(starts[-1], length), steps[-1])


def test_the_order_never_changes_since_stored_runs_recompute_it():
    order = StrandOrder(Blocks(np.arange(0, 1001, 50), 4, 100), seed=7, epoch=2)
    assert order.between(400, 408).tolist() == [549, 324, 616, 770, 732, 211, 869, 866]


def test_files_sorted_by_class_give_mixed_batches_that_differ_by_epoch_and_seed(tmp_path):
    source = ids_of(shards(write_shards(tmp_path, "jsonl.gz", [100] * 10)))
    first, second = (steps_of(trainer(batch_size=50).batches(source, epoch=epoch)) for epoch in (0, 1))
    assert min(len({n // 100 for n in step}) for step in first) >= 8
    assert first != second != steps_of(trainer(batch_size=50, seed=1).batches(source, epoch=1))
    assert sum(steps_of(trainer().batches(source, shuffle=False)), []) == list(range(1000))  # noqa: RUF017
    np.testing.assert_array_equal(trainer(devices=3).predict(source, lambda _, batch: batch["id"]), range(1000))


@pytest.mark.parametrize(("hosts", "batch_size", "accumulate"), [(4, 32, 1), (3, 50, 1), (4, 128, 2)])
def test_hosts_with_small_caches_read_each_block_about_once(hosts, batch_size, accumulate, tmp_path, monkeypatch):
    folder, loaded, load = write_shards(tmp_path, "jsonl", [1500] * 6), [], JsonLines.load
    monkeypatch.setattr(JsonLines, "load", lambda *args: loaded.append(args[2].records) or load(*args))
    for host in range(hosts):
        source, placement = (
            ids_of(shards(folder, strands=16, window=100)),
            Placement("sharded", hosts, batch_size, accumulate),
        )
        placement.host_devices = range(host, host + 1)
        loader = Loader(source, placement, seed=0, workers=2, collate=None, one_shape=True, skip_limit=0)
        list(loader.batches(schedule_for(source, batch_size, 0, shuffle=True).picks(0, until_epoch=1)))
    assert 9000 <= sum(loaded) <= 1.35 * 9000


def test_an_order_that_ignores_the_blocks_is_warned_of(tmp_path, caplog):
    source = shards(write_shards(tmp_path, "jsonl", [3000]), strands=1, window=200)
    list(source)
    assert "again and again" not in caplog.text
    for index in np.random.default_rng(0).permutation(3000)[:200]:
        source[index]
    assert caplog.text.count("again and again") == 1


def test_a_slice_is_a_source(tmp_path):
    source = shards(write_shards(tmp_path, "jsonl", [100, 100]))[10:-20][5:]
    assert sorted(np.concatenate(steps_of(trainer().batches(ids_of(source))))) == list(range(15, 180))


def test_files_are_indexed_once_and_again_if_they_change(tmp_path, monkeypatch):
    folder, scanned, scan = write_shards(tmp_path, "jsonl", [5, 5]), [], JsonLines.scan
    monkeypatch.setattr(JsonLines, "scan", lambda *args: scanned.append(args[1].path) or scan(*args))
    before = shards(folder)
    assert len(shards(folder)) == 10 and len(scanned) == 2
    write_jsonl(folder / "part-01.jsonl", records(5, 12))
    assert [plain(record) for record in shards(folder)] == records(0, 12)
    with pytest.raises(InputError, match=r"part-01.jsonl has changed"):
        trainer(tolerance=jaxpar.Tolerance(unreadable_examples=99)).evaluate(ids_of(before))


def test_a_run_resumes_on_moved_files_but_not_on_changed_ones(tmp_path):
    folder, whole = write_shards(tmp_path / "data", "jsonl", [20, 20]), trainer()
    whole.fit(ids_of(shards(folder)), steps=8)
    trainer(out=tmp_path / "run").fit(ids_of(shards(folder)), steps=3)
    moved = shutil.copytree(folder, tmp_path / "moved", copy_function=shutil.copy)
    resumed = trainer(out=tmp_path / "run")
    resumed.fit(ids_of(shards(moved)), steps=8)
    assert resumed.model["w"] == whole.model["w"]

    write_jsonl(moved / "part-01.jsonl", records(20, 40)[::-1])
    with pytest.raises(InputError, match=r"other data \(a change in part-01.jsonl"):
        trainer(out=tmp_path / "run").fit(ids_of(shards(moved)), steps=9)


def test_entering_ten_billion_records_takes_little_memory():
    tracemalloc.start()
    blocks = Blocks(np.arange(2**18 + 1) * 40_000, 64, 4096)
    assert len(set(StrandOrder(blocks, 0, 0).between(5 * 10**9, 5 * 10**9 + 8192))) == 8192
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_buckets_by_folder_glob_and_name(scheme, tmp_path, server, monkeypatch):
    for name, value in server.bucket_environment.items():
        monkeypatch.setenv(name, value)
    write_shards(tmp_path / "bucket" / "set", "parquet", [20, 30])
    write_shards(tmp_path / "bucket" / "set" / "sub", "parquet", [7], first=50)
    for name, count in {
        "set": 57,
        "set/": 57,
        "set/*.parquet": 50,
        "**/*.parquet": 57,
        "set/part-00.parquet": 20,
    }.items():
        assert list(shards(f"{scheme}://bucket/{name}")) == records(0, count)
    for name, message in {"set/*.tar": "No file matches", "nothing": "doesn't exist"}.items():
        with pytest.raises(InputError, match=message):
            shards(f"{scheme}://bucket/{name}")


def test_failed_and_cut_answers_are_asked_for_again_and_a_refusal_is_never_skipped(tmp_path, server, monkeypatch):
    monkeypatch.setenv("JAXPAR_SHARD_CACHE_GB", "0")
    write_shards(tmp_path, "jsonl", [100])
    server.faults = [503, "cut", 500, "cut"]
    assert list(shards(f"{server.url}/part-00.jsonl?signature=secret")) == records(0, 100) and not server.faults

    source, server.faults = shards(f"{server.url}/part-00.jsonl?signature=secret"), [403] * 99
    with pytest.raises(InputError, match=r"Can't read http\S+part-00.jsonl\..*credentials") as caught:
        trainer(tolerance=jaxpar.Tolerance(unreadable_examples=999)).evaluate(ids_of(source))
    assert "secret" not in str(caught.value)
    for name, message in ((f"{server.url}/*.jsonl", "HTTP can't list"), ("ftp://127.0.0.1/a.tar", "s3, gs, http")):
        with pytest.raises(InputError, match=message):
            shards(name)


def test_the_disk_cache_spares_downloads_and_stays_within_its_bound(tmp_path, server, monkeypatch):
    size = sum(path.stat().st_size for path in write_shards(tmp_path, "jsonl", [200] * 12).iterdir())
    for _ in range(2):
        assert len(list(shards(f"{server.url}/part-{{00..11}}.jsonl"))) == 2400
    assert server.sent.total() == size

    monkeypatch.setenv("JAXPAR_CACHE", str(tmp_path / "small"))
    monkeypatch.setenv("JAXPAR_SHARD_CACHE_GB", str(size / 3e9))
    assert list(shards(f"{server.url}/part-{{00..11}}.jsonl")) == records(0, 2400)
    assert 0 < sum(entry.stat().st_size for entry in os.scandir(tmp_path / "small" / "ranges")) <= size / 3


@pytest.mark.parametrize("names", [("train-0", "test-0"), ("train/0", "dev/0"), ("a/split=train/0", "a/split=val/0")])
def test_a_folder_of_several_splits_is_not_read_as_one(tmp_path, names):
    for name in (*(f"splits/{name}" for name in names), "topics/trains", "topics/values"):
        (path := tmp_path / f"{name}.jsonl").parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"id": 1}\n')
    with pytest.raises(InputError, match="several splits"):
        shards(tmp_path / "splits")
    assert len(shards(f"{tmp_path}/splits/**/*.jsonl")) == len(shards(tmp_path / "topics")) == 2
