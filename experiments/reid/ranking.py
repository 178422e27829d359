"""The single-query protocol. Queries are ranked a block at a time, so memory grows with the gallery alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

import jaxpar
from experiments.reid.market import UNKNOWN, People

RANKS = (1, 5, 10, 20, 50)
_BLOCK_DISTANCES = 1 << 23


@dataclass(frozen=True)
class Embedded:
    people: People
    features: np.ndarray


@dataclass(frozen=True)
class Ranking:
    """One query's gallery rows, nearest first, without those of its own identity from its own camera."""

    rows: np.ndarray
    squared_distances: np.ndarray
    correct: np.ndarray


def rankings(queries: Embedded, gallery: Embedded) -> Iterator[Ranking]:
    """Equal distances keep the gallery's order."""
    gallery_squares = np.einsum("ij,ij->i", gallery.features, gallery.features)
    block = max(1, _BLOCK_DISTANCES // len(gallery.features))
    for start in range(0, len(queries.features), block):
        features = queries.features[start : start + block]
        for query, products in enumerate(features @ gallery.features.T, start):
            distances = gallery_squares - 2 * products + queries.features[query] @ queries.features[query]
            identity, camera = queries.people.identities[query], queries.people.cameras[query]
            same = (gallery.people.identities == identity) & (identity != UNKNOWN)
            rows = np.argsort(distances, kind="stable")
            rows = rows[~(same & (gallery.people.cameras == camera))[rows]]
            yield Ranking(rows, np.maximum(distances[rows], 0), same[rows])


def retrieval_metrics(queries: Embedded, gallery: Embedded) -> dict[str, float]:
    """mAP and the CMC at `RANKS`, over the queries that have a match from another camera."""
    first_ranks, precisions = [], []
    for ranking in rankings(queries, gallery):
        ranks = np.flatnonzero(ranking.correct) + 1
        if len(ranks):
            first_ranks.append(ranks[0])
            precisions.append(np.mean(np.arange(1, len(ranks) + 1) / ranks))
    if not first_ranks:
        raise no_match(queries.people, gallery.people)
    scores = {"mAP": np.mean(precisions)} | {f"rank{k}": np.mean(np.array(first_ranks) <= k) for k in RANKS}
    # NaN sorts last, so a broken model would otherwise be scored on the order of the files.
    finite = np.isfinite(queries.features.sum()) and np.isfinite(gallery.features.sum())
    counts = {"queries": len(first_ranks), "gallery": len(gallery.features), "examples": len(queries.features)}
    return {name: float(x if finite else np.nan) for name, x in scores.items()} | {
        k: float(n) for k, n in counts.items()
    }


def require_a_match(queries: People, gallery: People) -> None:
    for identity, camera in zip(queries.identities, queries.cameras, strict=True):
        if ((gallery.identities == identity) & (gallery.cameras != camera)).any():
            return
    raise no_match(queries, gallery)


def no_match(queries: People, gallery: People) -> jaxpar.InputError:
    return jaxpar.InputError(
        f"No image in {queries.folder} has its identity in {gallery.folder} from another camera, so nothing can be "
        "scored. Check the identities and cameras in the file names."
    )
