"""What `predict` writes: the embeddings, and each query's best matches as a table and as a picture."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import jaxpar
from experiments.reid.market import UNKNOWN
from experiments.reid.ranking import Embedded, rankings
from experiments.shared.pixels import read_pixels, resize
from experiments.shared.text_files import write_csv

TILE, BORDER = (128, 64), 3
FRAMES = {"yes": (0, 158, 115), "no": (213, 60, 0), "": (128, 128, 128)}


def write_embeddings(queries: Embedded, gallery: Embedded, folder: Path) -> None:
    arrays: dict[str, Any] = {}
    for split, embedded in {"query": queries, "gallery": gallery}.items():
        names = [embedded.people.name(row) for row in range(len(embedded.features))]
        arrays |= {split: embedded.features, f"{split}_files": np.array(names)}
    with jaxpar.cluster.writing(folder, replace=True) as draft:
        np.savez(draft / "embeddings.npz", **arrays)


def write_matches(queries: Embedded, gallery: Embedded, count: int, folder: Path) -> None:
    def rows() -> Iterator[tuple[object, ...]]:
        for query, ranking in enumerate(rankings(queries, gallery)):
            name, tiles = queries.people.name(query), [_tile(queries.people.paths[query], FRAMES[""])]
            for place, row in enumerate(ranking.rows[:count]):
                known = UNKNOWN not in (queries.people.identities[query], gallery.people.identities[row])
                correct = ("yes" if ranking.correct[place] else "no") if known else ""
                distance = round(float(np.sqrt(ranking.squared_distances[place])), 6)
                yield name, place + 1, gallery.people.name(row), distance, correct
                tiles.append(_tile(gallery.people.paths[row], FRAMES[correct]))
            picture = folder / "matches" / f"{name}.png"
            picture.parent.mkdir(parents=True, exist_ok=True)
            gap = np.full_like(tiles[0][:, : 4 * BORDER], 255)
            Image.fromarray(np.hstack([tiles[0], gap, *tiles[1:]])).save(picture, compress_level=1)

    write_csv(folder / "matches.csv", ("query", "rank", "gallery", "distance", "correct"), rows())


def _tile(path: Path, frame: tuple[int, int, int]) -> np.ndarray:
    tile = np.full((TILE[0] + 2 * BORDER, TILE[1] + 2 * BORDER, 3), frame, np.uint8)
    tile[BORDER:-BORDER, BORDER:-BORDER] = resize(read_pixels(path), *TILE)
    return tile
