"""What the model said of a split, as metrics or as entries of the JSON Lines layout."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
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
from experiments.regions.scoring.original import OriginalScores, Sentence
from experiments.regions.scoring.text import TextMetrics
from experiments.shared.text_files import write_csv


@dataclass(frozen=True)
class Results:
    """`arrays` holds what `Describe` returns, with a row for each of the split's images.

    Attributes:
        picked: The places of the regions that the user asked for, if any.
        drawn: If the user gave the boxes, their names for each image.
    """

    split: Split
    arrays: dict[str, np.ndarray]
    skipped: frozenset[int]
    names: Sequence[str]
    image_size: int
    vocabulary: Vocabulary
    similarity: Similarity | None
    synthetic: bool
    picked: Sequence[int] = ()
    drawn: Sequence[Sequence[str]] | None = None
    _reports: dict[int, str] = field(default_factory=dict)  # Finding near repeats is slow.

    def entry(self, index: int) -> dict[str, Any]:
        """The detected regions, with boxes in the image's own pixels, and the report."""
        entry: dict[str, Any] = {"image": self.split[index].image, "synthetic": self.synthetic}
        if index in self.skipped:
            return entry | {"regions": [], "report": "", "unreadable": True}
        row = {name: np.asarray(array[index]) for name, array in self.arrays.items()}
        boxes = self._frame(index).to_image(row["boxes"].astype(float)).round(1)
        names, sentences = self._names(index), self._sentences(index)
        regions = [
            {
                "name": names[place],
                "box": boxes[place].tolist(),
                "selected": bool(row["selected"][place]),
                "abnormal": bool(row["abnormal"][place]),
                "sentence": sentences.get(place, ""),
            }
            for place in np.flatnonzero(row["detected"]).tolist()
        ]
        entry |= {"regions": regions, "report": self._report(index)}
        return entry | {"missed": missed} if (missed := self.missed(index)) else entry

    def missed(self, index: int) -> list[str]:
        """What the user asked for in vain: a region that wasn't detected, or a box with no area inside the image."""
        asked = self.picked if self.drawn is None else range(len(self.drawn[index]))
        return [self._names(index)[place] for place in asked if not self.arrays["detected"][index][place]]

    def write(self, file: Path) -> None:
        """Whole or not at all, one line for each image in the split's order."""
        with (
            jaxpar.cluster.writing(file.parent, replace=True) as folder,
            (folder / file.name).open("w", encoding="utf-8", errors="backslashreplace") as lines,
        ):
            for index in range(len(self.split)):
                lines.write(json.dumps(self.entry(index), ensure_ascii=False) + "\n")

    def write_for_chexbert(self, folder: Path) -> None:
        """The readable images' reports and, if they have any, their references, as two tables with the same rows."""
        folder.mkdir(parents=True, exist_ok=True)
        reports = [self._report(row) for row in self.readable]
        references = [self._reference(row) for row in self.readable]
        (folder / "references.csv").unlink(missing_ok=True)
        for name, texts in ({"generated": reports} | ({"references": references} if any(references) else {})).items():
            # pandas would read an empty cell as NaN, on which CheXbert fails.
            rows = ((self.split[row].image, text or " ") for row, text in zip(self.readable, texts, strict=True))
            write_csv(folder / f"{name}.csv", ("image", "Report Impression"), rows)

    def metrics(self, text_metrics: TextMetrics, original: OriginalScores) -> dict[str, float]:
        rows = self.readable
        if not rows:
            raise jaxpar.InputError(f"No image that the table in {self.split.folder} names can be read.")
        labels = [self.split[index].in_order(self.names) for index in rows]
        truths = [true_regions(regions, self._frame(index)) for index, regions in zip(rows, labels, strict=True)]
        truth = {name: np.stack([each[name] for each in truths]) for name in truths[0]}
        found = {name: np.asarray(self.arrays[name][rows]) for name in ("boxes", "detected", "selected", "abnormal")}
        sums = jax.tree.map(lambda count: count.sum(0, dtype=float), region_metrics.counts(found, truth))
        sentences = []
        for index, regions in zip(rows, labels, strict=True):
            for place, said in self._sentences(index).items():
                if (true := regions[place]).sentence:
                    sentences.append(Sentence(self.names[place], true.abnormal, said, true.sentence))
        reports, references = [self._report(index) for index in rows], [self._reference(index) for index in rows]
        return {
            **region_metrics.scores(sums, self.names),
            "regions_found": float(found["detected"].sum() / len(rows)),
            **text_metrics(reports, references),
            **original(reports, references, sentences),
            "examples": float(len(rows)),
        }

    @cached_property
    def readable(self) -> list[int]:
        return [index for index in range(len(self.split)) if index not in self.skipped]

    def _sentences(self, index: int) -> dict[int, str]:
        """By the place of each selected region."""
        tokens, lengths, selected = (np.asarray(self.arrays[name][index]) for name in ("tokens", "lengths", "selected"))
        places = np.flatnonzero(selected).tolist()
        return {place: self.vocabulary.decode(tokens[place, : lengths[place]]) for place in places}

    def _report(self, index: int) -> str:
        if index not in self._reports:
            self._reports[index] = join_report(self._sentences(index).values(), self.similarity)
        return self._reports[index]

    def _reference(self, index: int) -> str:
        """The table's report; else its sentences, in the order of the model's regions."""
        record = self.split[index]
        places = {name: place for place, name in enumerate(self._names(index))}
        regions = sorted((record.regions or {}).items(), key=lambda item: places.get(item[0], len(places)))
        return record.report or join_report(region.sentence for _, region in regions)

    def _names(self, index: int) -> Sequence[str]:
        return self.names if self.drawn is None else self.drawn[index]

    def _frame(self, index: int) -> Frame:
        width, height = self.arrays["size"][index].tolist()
        return Frame(width, height, self.image_size)
