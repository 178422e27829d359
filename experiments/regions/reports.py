"""From the regions' texts to one report."""

import itertools
import re
from collections.abc import Callable, Iterable

# A full stop ends a sentence unless it is in a number, or ends one of these abbreviations.
_ABBREVIATIONS = ("dr", "mr", "mrs", "ms", "vs", "e.g", "i.e", "a.m", "p.m", "approx")
_SENTENCE_END = re.compile(
    r"(?<=[.!?])" + "".join(rf"(?<!\b{re.escape(word)}\.)" for word in _ABBREVIATIONS) + r"\s+", re.IGNORECASE
)
NEAR_REPEAT_ABOVE = 0.9

Similarity = Callable[[str, str], float]


def join_report(texts: Iterable[str], similarity: Similarity | None = None) -> str:
    """The sentences of `texts` in order, each once. Of two that `similarity` finds alike, the shorter goes too."""
    sentences = list(dict.fromkeys(part for text in texts for part in _SENTENCE_END.split(text.strip()) if part))
    dropped: set[str] = set()
    if similarity is not None:
        for earlier, later in itertools.combinations(sentences, 2):
            if earlier not in dropped and later not in dropped and similarity(earlier, later) > NEAR_REPEAT_ABOVE:
                dropped.add(min(later, earlier, key=len))
    return " ".join(sentence for sentence in sentences if sentence not in dropped)
