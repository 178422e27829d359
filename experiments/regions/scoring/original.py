"""The original's scoring: pycocoevalcap's formulas, on text that keeps its case and commas."""

import math
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jaxpar
from experiments.regions.data.records import read_records
from experiments.regions.reports import join_report
from experiments.regions.scoring.meteor import Pair, meteor
from experiments.regions.scoring.text import ORDERS, Gram, cider, document_frequencies, grams, rouge_scorer
from jaxpar.models import read_pickle

_ROUGE_BETA = 1.2
_TINY, _SMALL = 1e-15, 1e-9  # What pycocoevalcap adds to BLEU's numerators and denominators.


class Sentence(NamedTuple):
    """What was written of a region that has a reference, and whether the region truly is abnormal."""

    region: str
    abnormal: bool
    said: str
    true: str


class OriginalScores:
    """Made before the work starts, so that a missing package or a bad file shows at once.

    Args:
        frequencies: For CIDEr. Without it every n-gram weighs the same, as with the file that the original's code
            makes: that counts all validation reports as one document.
    """

    def __init__(self, frequencies: str | None, *, with_meteor: bool) -> None:
        self._documents = {} if frequencies is None else read_frequencies(frequencies)
        self._with_meteor = with_meteor
        self._rouge = rouge_scorer(lambda text: text.split(" "))

    def __call__(
        self, reports: Sequence[str], references: Sequence[str], sentences: Sequence[Sentence] = ()
    ) -> dict[str, float]:
        pairs = [(_spaced(said), _spaced(true)) for said, true in zip(reports, references, strict=True)]
        ours, theirs = ([text.split() for text in texts] for texts in zip(*pairs, strict=True))
        scores = _bleu(ours, theirs)
        scores["rouge_l"] = statistics.fmean(self._rouge_l(*pair) for pair in pairs)
        scores["cider"] = cider(ours, theirs, self._documents)
        if self._with_meteor:
            scores |= meteor({"meteor": pairs} | _sentence_groups(sentences))
        return {f"original/{name}": score for name, score in scores.items()}

    def _rouge_l(self, said: str, true: str) -> float:
        precision, recall, _ = self._rouge.score(true, said)["rougeL"]
        return float(recall and (1 + _ROUGE_BETA**2) * precision * recall / (recall + _ROUGE_BETA**2 * precision))


def read_frequencies(location: str) -> Mapping[Gram, float]:
    """From a pickle like the original's, or counted with each report of a table as one document."""
    path = Path(location).expanduser()
    if {".bin", ".p", ".pkl", ".pickle"}.isdisjoint(path.suffixes):
        texts = (
            record.report or join_report(region.sentence for region in (record.regions or {}).values())
            for record in read_records(path)
        )
        reports = list(filter(None, texts))
        if not reports:
            raise jaxpar.InputError(f"{path} has no report or sentence to count document frequencies in.")
        # The original counts on other tokens than it scores: those of NLTK's wordpunct_tokenize, in lower case.
        return document_frequencies(re.findall(r"\w+|[^\w\s]+", report.lower()) for report in reports)
    counts = read_pickle(path)
    pairs = counts.items() if isinstance(counts, dict) else ()
    if not pairs or not all(isinstance(gram, tuple) and isinstance(count, int | float) for gram, count in pairs):
        raise jaxpar.InputError(f"{path} must hold a dict from tuples of words to counts, as the original's file does.")
    return dict(pairs)


def _spaced(text: str) -> str:
    return re.sub(" +", " ", text.replace(".", " ."))


def _bleu(reports: Sequence[list[str]], references: Sequence[list[str]]) -> dict[str, float]:
    ratio = (sum(map(len, reports)) + _TINY) / (sum(map(len, references)) + _SMALL)
    brevity, product, scores = math.exp(min(1 - 1 / ratio, 0)), 1.0, {}
    for order in ORDERS:
        pairs = zip(reports, references, strict=True)
        right = sum((grams(said, order) & grams(true, order)).total() for said, true in pairs)
        product *= (right + _TINY) / (sum(max(len(said) - order + 1, 0) for said in reports) + _SMALL)
        scores[f"bleu{order}"] = brevity * product ** (1 / order)
    return scores


def _sentence_groups(sentences: Sequence[Sentence]) -> dict[str, list[Pair]]:
    groups: dict[str, list[Pair]] = {}
    for sentence in sentences:
        kind = "abnormal" if sentence.abnormal else "normal"
        for name in ("sentences", f"sentences/{kind}", f"region/{sentence.region}"):
            groups.setdefault(f"meteor/{name}", []).append((_spaced(sentence.said), _spaced(sentence.true)))
    return dict(sorted(groups.items()))
