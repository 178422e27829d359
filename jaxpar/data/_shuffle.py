"""A random order of any length that takes no memory per example and no time to enter in the middle.

Stored runs resume by recomputing this order, so it must never change. That is why it doesn't use NumPy's generators,
whose streams may differ between versions.
"""

import numpy as np

_BLOCK = 1 << 16
_ROUNDS = 6


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)


class Permutation:
    """A permutation of `range(length)`, keyed by seed and epoch."""

    def __init__(self, length: int, seed: int, epoch: int) -> None:
        self._length = length
        key = _mix(_mix(np.array([seed], np.uint64) + np.uint64(0x9E3779B97F4A7C15)) + np.uint64(epoch))
        self._keys = _mix(key + np.arange(1, _ROUNDS + 1, dtype=np.uint64))
        self._start, self._block = 0, np.zeros(0, np.int64)

    def between(self, start: int, stop: int) -> np.ndarray:
        if start < self._start or stop > self._start + len(self._block):
            if self._length <= _BLOCK:
                # Feistel networks are visibly biased on tiny ranges; sorting by a hash is not.
                self._block = np.argsort(_mix(np.arange(self._length, dtype=np.uint64) + self._keys[0]))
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
            left, right = right, left ^ (_mix(right + key) & low_bits)
        return (left << half) | right
