"""What the model said of a split, as metrics or as entries of the JSON Lines layout."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxpar
from experiments.regions import region_metrics
from experiments.regions.data.examples import Frame, true_regions
from experiments.regions.data.splits import Split
from experiments.regions.language.vocabulary import Vocabulary
from experiments.regions.reports import Similarity, join_report
from experiments.regions.text_metrics import TextMetrics


@dataclass(frozen=True)
class Results:
    """`arrays` holds what `Describe` returns, with a row for each of the split's images."""

    split: Split
    arrays: dict[str, np.ndarray]
    skipped: frozenset[int]
    names: Sequence[str]
    image_size: int
    vocabulary: Vocabulary
    similarity: Similarity | None
    synthetic: bool

    def entry(self, index: int) -> dict[str, Any]:
        """The detected regions, with boxes in the image's own pixels, and the report."""
        entry: dict[str, Any] = {"image": self.split[index].image, "synthetic": self.synthetic}
        if index in self.skipped:
            return entry | {"regions": [], "report": "", "unreadable": True}
        row = {name: np.asarray(array[index]) for name, array in self.arrays.items()}
        boxes = self._frame(index).to_image(row["boxes"].astype(float)).round(1)
        regions = [
            {
                "name": self.names[place],
                "box": boxes[place].tolist(),
                "selected": bool(row["selected"][place]),
                "abnormal": bool(row["abnormal"][place]),
                "sentence": self.vocabulary.decode(row["tokens"][place, : row["lengths"][place]]),
            }
            for place in np.flatnonzero(row["detected"]).tolist()
        ]
        return entry | {"regions": regions, "report": join_report((r["sentence"] for r in regions), self.similarity)}

    def write(self, file: Path) -> None:
        """Whole or not at all, one line for each image in the split's order."""
        partial = file.with_name(file.name + ".partial")
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as lines:
            for index in range(len(self.split)):
                lines.write(json.dumps(self.entry(index), ensure_ascii=False) + "\n")
        partial.replace(file)

    def metrics(self, text_metrics: TextMetrics) -> dict[str, float]:
        rows = [index for index in range(len(self.split)) if index not in self.skipped]
        if not rows:
            raise jaxpar.InputError(f"No image that the table in {self.split.folder} names can be read.")
        labels = [self.split[index].in_order(self.names) for index in rows]
        truths = [true_regions(regions, self._frame(index)) for index, regions in zip(rows, labels, strict=True)]
        truth = {name: np.stack([each[name] for each in truths]) for name in truths[0]}
        found = {name: np.asarray(self.arrays[name][rows]) for name in ("boxes", "detected", "selected", "abnormal")}
        sums = jax.tree.map(lambda count: count.sum(0, dtype=float), region_metrics.counts(found, truth))
        references = [
            self.split[index].report or join_report(region.sentence for region in regions)
            for index, regions in zip(rows, labels, strict=True)
        ]
        return {
            **region_metrics.scores(sums, self.names),
            "regions_found": float(found["detected"].sum() / len(rows)),
            **text_metrics([self.entry(index)["report"] for index in rows], references),
            "examples": float(len(rows)),
        }

    def _frame(self, index: int) -> Frame:
        width, height = self.arrays["size"][index].tolist()
        return Frame(width, height, self.image_size)
