"""Several real processes, with real collectives on loopback."""

import os
import re

import numpy as np
import pytest

from tests.cluster import jobs, program
from tests.toy import Net, assert_close, make_data


@pytest.fixture(scope="module")
def one_process():
    return program.one_result(None, devices=4)["results"]


@pytest.mark.slow
@pytest.mark.promise
def test_hosts_give_the_result_of_one_process_under_every_strategy(one_process, tmp_path):
    ranks = jobs.run("one_result", tmp_path, 2, 2)
    for rank in ranks:
        for strategy, result in rank["results"].items():
            assert_close(result, one_process["sharded"])
            assert_close(one_process[strategy], one_process["sharded"])
            assert_close(result, ranks[0]["results"][strategy], atol=0)
        assert rank["reads"] <= 2 * 7 * 16 // 2
        assert rank["listening"] and {ip.removeprefix("::ffff:") for ip in rank["listening"]} == {"127.0.0.1"}


@pytest.mark.slow
def test_hosts_agree_on_the_real_rows_of_a_loss_that_crosses_them(tmp_path):
    for rank in jobs.run("crossing", tmp_path, 2, 1):
        assert_close(rank, program.crossing(None, devices=1))


@pytest.fixture(scope="module")
def together(tmp_path_factory):
    folder = tmp_path_factory.mktemp("together")
    return jobs.run("together", folder), folder


def test_ranks_exchange_host_values(together):
    for rank, found in enumerate(together[0]):
        assert found["place"] == (rank, 2, rank)
        assert [(each["rank"], each["array"].tolist()) for each in found["gathered"]] == [(0, [0, 1]), (1, [1, 2])]
        assert found["broadcast"] == ("from", 1)


def test_every_host_is_told_of_a_disagreement(together):
    for found in together[0]:
        assert "data length: rank 0 has 20, and rank 1 has 21" in found["length"]
        assert "batch size: rank 0 has 8, and rank 1 has 9" in found["batch"]
        assert "starting weights" in found["weights"]
        assert "run folder" in found["folder"]
        assert "sampler" in found["sampler"]


def test_short_data_one_sided_stops_skips_and_collates_keep_the_hosts_in_step(together):
    for found in together[0]:
        assert (found["short"]["step"], found["short"]["examples"], found["short"]["val/examples"]) == (2, 9, 1)
        assert found["stopped_at"] == 3
        scores, skipped = found["skipping"]
        assert (scores["examples"], scores["unreadable"], skipped) == (7, 2, [2, 7])
        assert found["collated"].tolist() == list(range(1, 9))


@pytest.mark.promise
def test_one_host_loads_weights_alone_and_all_save_afterwards(together):
    assert_close(*together[0][1]["alone"], atol=0)
    for found in together[0]:
        assert_close(*found["saved_after"], atol=0)


def test_a_compilation_cache_that_all_ranks_see_stays_on(together):
    folder = os.environ["JAX_COMPILATION_CACHE_DIR"]
    assert [found["cache"] for found in together[0]] == [folder, folder]


def test_draws_differ_by_example_and_epoch_but_not_by_workers_or_processes(together):
    alone = program.draws(workers=0, devices=1)
    assert len(set(alone)) == 32
    assert [found["draws"] for found in together[0]] == [[alone, alone]] * 2


def test_rank_0_has_the_console_and_every_rank_a_log(together):
    folder = together[1]
    output = (folder / "output.txt").read_text()
    assert "[rank 0] hello from 0" in output and "[rank 1] hello from 1" in output
    assert re.findall(r"\[rank (\d)\] epoch 1 ", output) == ["0"]
    for rank in (0, 1):
        assert "epoch 1" in (folder / "run" / "logs" / f"rank-{rank}.log").read_text()


@pytest.mark.slow
def test_a_killed_prediction_resumes_on_another_topology(tmp_path):
    batch_size, before, after = 16, (1, 2), (2, 1)
    with jobs.start("predict", tmp_path, *before, batch_size=batch_size, die_at=16_355) as job:
        assert job.finish() != 0
    marked = np.load(tmp_path / "predictions" / "status.npy") > 0
    assert 0 < marked.sum() <= 16_355
    finished = int(marked.argmin())  # Each host marks its own rows, and a step that is half marked is taken again.
    np.load(tmp_path / "predictions" / "output-0.npy", mmap_mode="r+")[finished // 2] = 7  # To show that it is kept.
    ranks = jobs.run("predict", tmp_path, *after, batch_size=batch_size)

    model = Net()
    model.eval()
    expected = np.array(model(make_data(32_711)["x"]))
    expected[223], expected[finished // 2] = 0, 7
    for rank in ranks:
        np.testing.assert_allclose(rank["logits"], expected, atol=1e-5)
        assert rank["skipped"] == [223]
    assert sum(rank["reads"] for rank in ranks) <= 32_711 - finished + 2 * batch_size + 35  # And some to compare.
