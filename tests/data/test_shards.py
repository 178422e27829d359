"""The order of shards, their index, and reading them from servers."""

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
from jaxpar.data._order import Blocks, StrandOrder
from jaxpar.data._schedules import schedule_for
from jaxpar.data._shards._framed import JsonLines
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
