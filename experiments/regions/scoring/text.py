"""BLEU by sacreBLEU, ROUGE-L by rouge-score, and CIDEr-D, all on the same lower-cased tokens."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import jaxpar

ORDERS = (1, 2, 3, 4)
_CIDER_SIGMA = 6.0

Gram = tuple[str, ...]


class TextMetrics:
    """Made before the work starts, so that a missing package shows at once."""

    def __init__(self) -> None:
        sacrebleu = jaxpar.import_extra("sacrebleu", "regions", "Scoring reports")
        self._tokenize = sacrebleu.BLEU(tokenize="13a").tokenizer
        self._bleu = sacrebleu.BLEU(tokenize="none", smooth_method="none", force=True)
        self._rouge = rouge_scorer(str.split)

    def __call__(self, reports: Sequence[str], references: Sequence[str]) -> dict[str, float]:
        """From 0 to 1, and CIDEr to 10. An empty report whose reference is empty too counts in none of them."""
        pairs = [[self._tokenize(text.lower()) for text in pair] for pair in zip(reports, references, strict=True)]
        pairs = [pair for pair in pairs if any(pair)]
        if not pairs:
            return dict.fromkeys([*(f"bleu{order}" for order in ORDERS), "rouge_l", "cider"], math.nan)
        ours, theirs = map(list, zip(*pairs, strict=True))
        bleu = self._bleu.corpus_score(ours, [theirs])
        precisions = [right / max(said, 1) for right, said in zip(bleu.counts, bleu.totals, strict=True)]
        return {
            **{f"bleu{order}": bleu.bp * math.prod(precisions[:order]) ** (1 / order) for order in ORDERS},
            "rouge_l": statistics.fmean(self._rouge.score(true, said)["rougeL"].fmeasure for said, true in pairs),
            "cider": cider([text.split() for text in ours], [text.split() for text in theirs]),
        }


def rouge_scorer(tokenize: Callable[[str], list[str]]) -> Any:
    """rouge-score's own tokenizer would drop every letter outside ASCII."""
    rouge = jaxpar.import_extra("rouge_score.rouge_scorer", "regions", "Scoring reports")
    return rouge.RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=tokenize))


def document_frequencies(documents: Iterable[list[str]]) -> dict[Gram, int]:
    return Counter(gram for words in documents for order in ORDERS for gram in grams(words, order))


def cider(
    reports: Sequence[list[str]], references: Sequence[list[str]], frequencies: Mapping[Gram, float] | None = None
) -> float:
    """CIDEr-D as the COCO caption server computes it, with one reference each; by default on their own frequencies."""
    documents = document_frequencies(references) if frequencies is None else frequencies

    def weighted(words: list[str], order: int) -> dict[Gram, float]:
        counts = grams(words, order).items()
        return {gram: count * math.log(len(references) / max(documents.get(gram, 0), 1)) for gram, count in counts}

    def similarity(said: list[str], true: list[str], order: int) -> float:
        ours, theirs = weighted(said, order), weighted(true, order)
        overlap = sum(min(weight, theirs[gram]) * theirs[gram] for gram, weight in ours.items() if gram in theirs)
        penalty = math.exp(-((len(said) - len(true)) ** 2) / (2 * _CIDER_SIGMA**2))
        return overlap and penalty * overlap / (math.hypot(*ours.values()) * math.hypot(*theirs.values()))

    pairs = zip(reports, references, strict=True)
    return 10 * statistics.fmean(similarity(said, true, order) for said, true in pairs for order in ORDERS)


def grams(words: list[str], order: int) -> Counter[Gram]:
    return Counter(tuple(words[start : start + order]) for start in range(len(words) - order + 1))
