"""Random orders of any length, which take no memory per example and can be entered anywhere.

Stored runs resume by recomputing these orders, so they must never change. That is why they are built from hashes, and
not from NumPy's generators, whose streams may differ between versions.
"""

import functools
from dataclasses import dataclass

import numpy as np

USUAL_STRANDS = 64
AHEAD = 1 << 13  # How many places of an order are computed at once.
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_BLOCK = 1 << 16
_FEISTEL_ROUNDS = 6
_SWAP_ROUNDS = 24


def scrambled(values: np.ndarray) -> np.ndarray:
    """Hashes 64-bit integers with the last stage of SplitMix64."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)


def hashed(seed: int, *streams: int | np.ndarray) -> np.ndarray:
    """Derives a key from a seed and further numbers, or one key for each entry if some are arrays."""
    key = scrambled(np.array([seed], np.uint64) + GOLDEN)
    for stream in streams:
        key = scrambled(key + np.asarray(stream).astype(np.uint64))
    return key


class Permutation:
    """A permutation of `range(length)`, keyed by seed and epoch."""

    def __init__(self, length: int, seed: int, epoch: int) -> None:
        self._length = length
        self._keys = scrambled(hashed(seed, epoch) + np.arange(1, _FEISTEL_ROUNDS + 1, dtype=np.uint64))
        self._start, self._block = 0, np.zeros(0, np.int64)

    def between(self, start: int, stop: int) -> np.ndarray:
        if start < self._start or stop > self._start + len(self._block):
            if self._length <= _BLOCK:
                # Feistel networks are visibly biased on tiny ranges; sorting by a hash is not.
                self._block = np.argsort(scrambled(np.arange(self._length, dtype=np.uint64) + self._keys[0]))
            else:
                end = min(max(stop, start + _BLOCK), self._length)
                self._start, self._block = start, self._walk(np.arange(start, end, dtype=np.uint64))
        return self._block[start - self._start : stop - self._start]

    def _walk(self, places: np.ndarray) -> np.ndarray:
        """Encrypts each place again and again until it lands inside the range, which keeps the map one-to-one."""
        outside = np.arange(len(places))
        while len(outside):
            places[outside] = self._feistel(places[outside])
            outside = outside[places[outside] >= self._length]
        return places.astype(np.int64)

    def _feistel(self, places: np.ndarray) -> np.ndarray:
        half = ((self._length - 1).bit_length() + 1) // 2
        low_bits = np.uint64((1 << half) - 1)
        left, right = places >> half, places & low_bits
        for key in self._keys:
            left, right = right, left ^ (scrambled(right + key) & low_bits)
        return (left << half) | right


def scattered(places: np.ndarray, lengths: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where each place goes in the permutation of `range(length)` that its key picks: the swap-or-not shuffle."""
    places, lengths = places.astype(np.uint64), lengths.astype(np.uint64)
    for _ in range(_SWAP_ROUNDS):
        keys = scrambled(keys + GOLDEN)
        partners = (keys % lengths + lengths - places) % lengths
        places = np.where(scrambled(np.maximum(places, partners) + keys) >> 63, partners, places)
    return places.astype(np.int64)


@dataclass(frozen=True)
class Blocks:
    """The layout of a source whose records are read a block at a time.

    Attributes:
        starts: The index of each block's first record, and last the number of records.
        strands: How many places of the data are read at a time. It is a power of two.
        window: How many records of a strand are shuffled together.
    """

    starts: np.ndarray
    strands: int
    window: int


def sides(places: np.ndarray, strands: int) -> np.ndarray:
    """Where in a batch the strand of each place belongs, from 0 to 1.

    That is the place's low bits in reverse, so any run of places is spread evenly over the halves, the quarters, and
    so on, of a batch.
    """
    bits = np.arange(strands.bit_length() - 1)
    return ((places[:, None] >> bits) & 1) @ 0.5 ** (bits + 1) + 0.5 / strands


class StrandOrder:
    """One epoch of a source with blocks, in an order in which hosts need different blocks, and each about once.

    The epoch shuffles the blocks and cuts their records into *strands*, which take turns to give a record. Each strand
    is shuffled again within windows. A step's rows are sorted by strand, so a host's rows come from a few strands of
    its own, however many hosts there are. With no seed, blocks and windows stay in order.
    """

    def __init__(self, blocks: Blocks, seed: int | None, epoch: int, batch_size: int = 1) -> None:
        self._blocks, self._seed, self._epoch = blocks, seed, epoch
        self._length, counts = int(blocks.starts[-1]), np.diff(blocks.starts)
        order = (
            np.arange(len(counts)) if seed is None else Permutation(len(counts), seed, epoch).between(0, len(counts))
        )
        self._ends = np.cumsum(counts[order])
        self._shifts = blocks.starts[1:][order] - self._ends

        turns = np.arange(blocks.strands)
        self._sides = sides(turns, blocks.strands)
        by_side = np.argsort(self._sides)
        self._whole = self._length - self._length % batch_size
        in_turn = (self._whole - turns + blocks.strands - 1) // blocks.strands
        # A last, short batch fills only the first hosts, so its rows come from their strands.
        last = np.arange(self._length - self._whole) * blocks.strands // batch_size
        self._last_strands = by_side[last]
        self._last_steps = in_turn[self._last_strands] + np.arange(len(last)) - np.searchsorted(last, last)
        self._strand_lengths = in_turn + np.bincount(self._last_strands, minlength=blocks.strands)
        self._strand_starts = np.zeros_like(turns)
        self._strand_starts[by_side[1:]] = np.cumsum(self._strand_lengths[by_side])[:-1]
        self._start, self._ahead = 0, np.zeros(0, np.int64)

    def _locate(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far along its strand each place is, and that strand."""
        (steps, strands), late = np.divmod(places, self._blocks.strands), places >= self._whole
        rows = places[late] - self._whole
        steps[late], strands[late] = self._last_steps[rows], self._last_strands[rows]
        return steps, strands

    def at(self, places: np.ndarray) -> np.ndarray:
        """The records that come at these places of the epoch."""
        steps, strands = self._locate(places)
        if self._seed is not None:
            window, lengths = self._blocks.window, self._strand_lengths[strands]
            # Strands move to their next window at different times, so that reading is spread over the steps.
            phases = np.where(lengths > window, strands * window // self._blocks.strands, 0)
            numbers = (steps + phases) // window
            first = np.maximum(numbers * window - phases, 0)
            sizes = np.minimum((numbers + 1) * window - phases, lengths) - first
            steps = first + scattered(steps - first, sizes, hashed(self._seed, self._epoch, strands, numbers))
        shuffled = self._strand_starts[strands] + steps
        return shuffled + self._shifts[np.searchsorted(self._ends, shuffled, side="right")]

    def between(self, start: int, stop: int) -> np.ndarray:
        """The rows of the step that takes these places."""
        if start < self._start or stop > self._start + len(self._ahead):
            places = np.arange(start, min(max(stop, start + AHEAD), self._length))
            self._start, self._ahead, self._ahead_sides = start, self.at(places), self._sides[self._locate(places)[1]]
        taken = slice(start - self._start, stop - self._start)
        return self._ahead[taken][np.argsort(self._ahead_sides[taken], kind="stable")]


class Repeating:
    """The shuffled epochs of one source, end to end. `number` sets its shuffle apart from that of other sources."""

    def __init__(self, length: int, blocks: Blocks | None, seed: int | None, number: int) -> None:
        self._length = length
        self._seed = None if seed is None else int(hashed(seed, number)[0])
        self._strands = blocks.strands if blocks else USUAL_STRANDS
        self._order = None
        if blocks and seed is not None:
            self._order = functools.lru_cache(1)(functools.partial(StrandOrder, blocks, self._seed))

    def at(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the example of each draw, and where in a batch it belongs (see `sides`)."""
        epochs, places = np.divmod(draws, self._length)
        indices = places.copy()
        if self._order and self._length > self._strands:
            for epoch in np.unique(epochs).tolist():
                indices[epochs == epoch] = self._order(epoch).at(places[epochs == epoch])
        elif self._seed is not None:
            indices = scattered(places, np.array([self._length]), hashed(self._seed, epochs))
        return indices, sides(places if self._length > self._strands else draws, self._strands)
