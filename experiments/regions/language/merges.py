"""Learns byte-level BPE. The `tokenizers` package can't since its version 1; this finds the merges that it found."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise

from experiments.shared.byte_letters import LETTERS

MOST_TOKENS = 8192
_FEWEST_USES = 2
# GPT-2's words: endings, and runs of letters, of digits, of other signs or of spaces.
_WORD = re.compile(r"'s|'t|'re|'ve|'m|'ll|'d| ?[^\W\d_]+| ?\d+| ?(?:[^\s\w]|_)+|\s+(?!\S)|\s+")

Pair = tuple[str, str]


def learn_merges(sentences: Iterable[str]) -> list[str]:
    """Each merge as two pieces with a space between. They are all that a run has to keep."""
    uses = Counter(word for sentence in sentences for word in _WORD.findall(sentence))
    pieces = {word: [LETTERS[byte] for byte in word.encode()] for word in uses}
    numbers = {letter: number for number, letter in enumerate(sorted(LETTERS))}
    counts: Counter[Pair] = Counter()
    words_with: defaultdict[Pair, set[str]] = defaultdict(set)
    queue: list[tuple[int, int, int, Pair]] = []  # The commonest pair first, and of equals that of the oldest pieces.

    def count(words: Iterable[str], sign: int) -> set[Pair]:
        changed = set()
        for word in words:
            for pair in pairwise(pieces[word]):
                counts[pair] += sign * uses[word]
                words_with[pair].add(word)
                changed.add(pair)
        return changed

    def offer(pairs: set[Pair]) -> None:
        for pair in pairs:
            if counts[pair] >= _FEWEST_USES:
                heapq.heappush(queue, (-counts[pair], numbers[pair[0]], numbers[pair[1]], pair))

    offer(count(uses, 1))
    merges = []
    while queue and len(numbers) < MOST_TOKENS:
        offered, _, _, pair = heapq.heappop(queue)
        if -offered == counts[pair]:  # Otherwise it was offered again since.
            merges.append(" ".join(pair))
            numbers.setdefault("".join(pair), len(numbers))
            words = words_with.pop(pair)
            before = count(words, -1)
            pieces |= {word: _merged(pieces[word], pair) for word in words}
            offer(before | count(words, 1))
    return merges


def _merged(pieces: list[str], pair: Pair) -> list[str]:
    merged: list[str] = []
    for piece in pieces:
        if merged and (merged[-1], piece) == pair:
            merged[-1] += piece
        else:
            merged.append(piece)
    return merged
