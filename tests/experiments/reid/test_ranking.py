import csv
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.distance import cdist
from sklearn.metrics import average_precision_score

import jaxpar
from experiments.reid import ranking
from experiments.reid.market import UNKNOWN, People
from experiments.reid.matches import BORDER, FRAMES, write_matches
from experiments.reid.ranking import Embedded, rankings, retrieval_metrics
from tests.experiments.shared.commands import python


def embedded(rows, folder=Path()):
    """Rows of identity, camera and features."""
    rows = np.asarray(rows, float)
    paths = [folder / f"{row}.png" for row in range(len(rows))]
    return Embedded(People(folder, paths, *rows[:, :2].T.astype(int)), rows[:, 2:])


def test_a_worked_example():
    first = [(1, 1, 1), (2, 1, 2), (1, 2, 3), (0, 3, 4), (1, 3, 5)]  # Removed, miss, hit, miss, hit.
    second = [(3, 2, 101), (0, 2, 102), (3, 3, 103)]  # Hit, miss, hit.
    queries = embedded([(1, 1, 0), (3, 1, 100), (2, 1, 0)])  # The last has no match from another camera.

    metrics = retrieval_metrics(queries, embedded(first + second))

    assert metrics["mAP"] == pytest.approx((1 / 2 + 5 / 6) / 2)
    assert [metrics[name] for name in ("rank1", "rank5", "queries", "examples")] == [0.5, 1, 2, 3]


@given(st.integers(0, 20))
def test_map_and_cmc_equal_scikit_learn_and_counting(monkeypatch, seed):
    monkeypatch.setattr(ranking, "_BLOCK_DISTANCES", 250)
    rng = np.random.default_rng(seed)
    queries, gallery = (
        np.c_[rng.integers(30, size=n), rng.integers(3, size=n), rng.normal(size=(n, 4))] for n in (10, 80)
    )
    precisions, wrong_ahead = [], []
    for query, distances in zip(queries, cdist(queries[:, 2:], gallery[:, 2:]), strict=True):
        kept = (gallery[:, :2] != query[:2]).any(1)
        correct, distances = gallery[kept, 0] == query[0], distances[kept]
        if correct.any():
            precisions.append(average_precision_score(correct, -distances))
            wrong_ahead.append((distances < distances[correct].min()).sum())

    metrics = retrieval_metrics(embedded(queries), embedded(gallery))

    assert metrics["mAP"] == pytest.approx(np.mean(precisions))
    for k in (1, 5, 10, 20, 50):
        assert metrics[f"rank{k}"] == np.mean(np.array(wrong_ahead) < k)


def test_ties_keep_the_gallerys_order():
    (found,) = rankings(embedded([(1, 1, 0)]), embedded([(2, 2, row % 2) for row in range(100)]))

    assert found.rows.tolist() == [*range(0, 100, 2), *range(1, 100, 2)]


def test_broken_features_and_unmatched_queries_get_no_score():
    assert np.isnan(retrieval_metrics(embedded([(1, 1, np.nan)]), embedded([(1, 2, 0)]))["mAP"])
    with pytest.raises(jaxpar.InputError, match="from another camera"):
        retrieval_metrics(embedded([(1, 1, 0)]), embedded([(1, 1, 0), (2, 2, 0)]))


def test_matches_are_listed_and_drawn_nearest_first(tmp_path):
    for row in range(4):
        Image.new("L", (8, 16), 50 * row).save(tmp_path / f"{row}.png")
    gallery = embedded([(1, 1, 0), (UNKNOWN, UNKNOWN, 3), (1, 2, 2), (2, 2, 1)], tmp_path)

    write_matches(embedded([(1, 1, 0)], tmp_path), gallery, 10, tmp_path)

    with (tmp_path / "matches.csv").open() as file:
        rows = [row[1:] for row in csv.reader(file)][1:]
    assert rows == [["1", "3.png", "1.0", "no"], ["2", "2.png", "2.0", "yes"], ["3", "1.png", "3.0", ""]]
    picture = np.asarray(Image.open(tmp_path / "matches/0.png.png"))
    middles = picture.shape[1] - 35 - 70 * np.arange(3)[::-1]
    assert picture[BORDER, middles, 0].tolist() == [150, 100, 50]
    np.testing.assert_array_equal(picture[0, middles], [FRAMES["no"], FRAMES["yes"], FRAMES[""]])


MARKET_SIZED = """
from pathlib import Path
import numpy as np
from experiments.reid.market import People
from experiments.reid.ranking import Embedded, retrieval_metrics

rng = np.random.default_rng(0)
queries, gallery = (
    Embedded(People(Path(), [], np.arange(n) % 750, rng.integers(6, size=n)), rng.random((n, 2048), np.float32))
    for n in (3368, 19732)
)
print(retrieval_metrics(queries, gallery)["queries"])
print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads the peak memory as Linux reports it")
def test_market_1501_is_ranked_in_under_a_gigabyte():
    done = python("-c", MARKET_SIZED)

    assert done.returncode == 0, done.stderr
    queries, peak_kib = map(float, done.stdout.split())
    print(f"The whole process peaked at {peak_kib * 1024 / 1e6:.0f} MB.")
    assert queries == 3368 and peak_kib * 1024 < 1e9
