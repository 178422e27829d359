"""Validation examples for data that comes without any."""

import hashlib
from collections.abc import Iterable

import numpy as np


def hold_out(count: int, fraction: float) -> tuple[list[int], list[int]]:
    """The rows to train on and the rows to validate on. No seed changes them, so runs can be compared."""
    held = min(max(round(count * fraction), 1), count - 1) if fraction else 0
    order = np.random.RandomState(0).permutation(count)  # NumPy never changes this generator's stream.
    return sorted(order[held:].tolist()), sorted(order[:held].tolist())


def fingerprint(names: Iterable[str]) -> str:
    """Recognises a split by its examples' names, wherever its folder has been moved."""
    return hashlib.sha256("\n".join(names).encode(errors="surrogateescape")).hexdigest()[:16]
