"""The order of data that is read a block at a time, such that hosts need different blocks, and each about once.

An epoch shuffles the blocks and cuts their records into *strands*, which take turns to give a record. Each strand is
shuffled again within windows. A step's rows are sorted by strand, so a host's rows come from a few strands of its own,
however many hosts there are. Stored runs resume by recomputing this order, so it must never change.
"""

from dataclasses import dataclass

import numpy as np

from jaxpar.data._shuffle import Permutation, _mix

USUAL_STRANDS = 64
_ROUNDS = 24
_AHEAD = 1 << 13  # Places computed at once.


@dataclass(frozen=True)
class Blocks:
    """
    Attributes:
        starts: The index of each block's first record, and last the number of records.
        strands: A power of two.
        window: How many records of a strand are shuffled together.
    """

    starts: np.ndarray
    strands: int
    window: int


def scattered(places: np.ndarray, lengths: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where each place goes in the permutation of `range(length)` that its key picks: the swap-or-not shuffle."""
    places, lengths = places.astype(np.uint64), lengths.astype(np.uint64)
    for _ in range(_ROUNDS):
        keys = _mix(keys + np.uint64(0x9E3779B97F4A7C15))
        partners = (keys % lengths + lengths - places) % lengths
        places = np.where(_mix(np.maximum(places, partners) + keys) >> 63, partners, places)
    return places.astype(np.int64)


def hashed(seed: int, *streams: int | np.ndarray) -> np.ndarray:
    key = _mix(np.array([seed], np.uint64) + np.uint64(0x9E3779B97F4A7C15))
    for stream in streams:
        key = _mix(key + np.asarray(stream).astype(np.uint64))
    return key


def sides(places: np.ndarray, strands: int) -> np.ndarray:
    """Where in a batch the strand of each place belongs, from 0 to 1.

    That is the place's low bits in reverse, so any run of places is spread evenly over the halves, the quarters, and
    so on, of a batch.
    """
    bits = np.arange(strands.bit_length() - 1)
    return ((places[:, None] >> bits) & 1) @ 0.5 ** (bits + 1) + 0.5 / strands


class StrandOrder:
    """One epoch. With no seed, blocks and windows stay in order."""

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
            places = np.arange(start, min(max(stop, start + _AHEAD), self._length))
            self._start, self._ahead, self._ahead_sides = start, self.at(places), self._sides[self._locate(places)[1]]
        taken = slice(start - self._start, stop - self._start)
        return self._ahead[taken][np.argsort(self._ahead_sides[taken], kind="stable")]
