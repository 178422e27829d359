"""Real processes on loopback."""

import json
import sys

import numpy as np
import pytest

from tests.cluster import jobs
from tests.data import program
from tests.data.files import records, write_parquet, write_shards


def launch(scenario, folder, processes, devices, **options):
    arguments = ["-m", "tests.data.program", scenario, json.dumps({"folder": str(folder), **options})]
    with jobs.Job([*jobs.launcher(processes, devices), *arguments], folder / "output.txt") as job:
        if options.get("killed_at"):
            assert job.finish() != 0
            jobs.wait_for(lambda: not job.survivors())
            return None
        assert job.finish() == 0, job.output
    return [jobs.result(folder, rank) for rank in range(processes)]


@pytest.mark.slow
def test_a_packed_mixture_gives_the_same_rows_on_any_topology_and_after_a_kill(tmp_path):
    write_shards(tmp_path / "parquet", "parquet", [700, 0, 90])
    write_shards(tmp_path / "jsonl", "jsonl", [300], first=1000)
    launch("train", tmp_path, 2, 2, workers="processes", killed_at=14, run="run", own_cache=True)
    expected = program.train(tmp_path, devices=1)
    assert len(set(expected.values())) == 30 and program.train(tmp_path, devices=4, workers=2) == expected

    logged = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert len(logged) >= 8 and all(round(line["rows"]) == expected[line["step"]] for line in logged)
    resumed = program.train(tmp_path, devices=4, run="run")
    assert min(resumed) in (9, 13) and resumed.items() <= expected.items()


@pytest.mark.external
def test_four_processes_read_the_files_about_once_and_write_their_own_predictions(tmp_path, server):
    counts, noise = [250, 400, 150, 300, 200], np.random.default_rng(0)
    write_shards(tmp_path / "tar", "tar", counts)
    (tmp_path / "parquet").mkdir()
    for number, rows in enumerate(np.split(np.array(records(0, 1300)), np.cumsum(counts)[:-1])):
        rows = [row | {"text": noise.bytes(500).hex()} for row in rows]
        write_parquet(tmp_path / f"parquet/part-{number:02}.parquet", rows, group=65, write_statistics=False)

    results = launch("passes", tmp_path, 4, 1, url=server.url, files=5)

    for suffix in ("parquet", "tar"):
        share = server.sent[suffix] / sum(path.stat().st_size for path in (tmp_path / suffix).iterdir())
        print(suffix, share, file=sys.stderr)
        assert share <= 1.5
        assert results[0][suffix] == sum(range(1300))
    for result in results:
        assert result["shards"].tolist() == list(range(1300)) and result["iterable"].tolist() == list(range(65))
        assert "must not split itself by rank" in result["split by rank"] and 330 < result["written"] < 360
