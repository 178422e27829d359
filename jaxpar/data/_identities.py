"""Batches of P identities with K examples each, for losses that compare the examples of a batch."""

import numpy as np
from numpy.typing import ArrayLike

from jaxpar._errors import InputError, check_count
from jaxpar.data._shuffle import _mix


class IdentitySampler:
    """A `sampler` for `fit`: each step has `identities` different labels, with `per_identity` examples of each.

    Each epoch shuffles an identity's examples, cuts them into groups of `per_identity` and leaves out the rest. One
    with too few gives a single group, in which examples repeat. A step takes a group from each of `identities` random
    identities, and the epoch ends when fewer have one left, so epochs differ a little in length.

    The steps depend on the labels, the seed and the epoch alone. Give the trainer this sampler's `batch_size`.

    Args:
        labels: One number or string per example.
    """

    def __init__(self, labels: ArrayLike, *, identities: int, per_identity: int) -> None:
        check_count("identities", identities)
        check_count("per_identity", per_identity)
        labels = np.asarray(labels)
        if labels.ndim != 1:
            raise InputError(f"IdentitySampler needs one label per example, but the labels have shape {labels.shape}.")
        _, self._owners, self._counts = np.unique(labels, return_inverse=True, return_counts=True)
        if len(self._counts) < identities:
            raise InputError(
                f"A batch needs {identities} different identities, but the data has {len(self._counts)}. "
                "Lower the batch size, or take more examples of each identity."
            )
        self._identities, self._per_identity = identities, per_identity
        self.batch_size = identities * per_identity

    def __call__(self, seed: int, epoch: int) -> np.ndarray:
        """`[steps, batch_size]` indices, with an identity's examples side by side."""
        examples, size = len(self._owners), self._per_identity
        groups_left = np.maximum(self._counts // size, 1).tolist()
        noise = _noise(seed, epoch, examples + sum(groups_left))
        shuffled = np.lexsort((noise[:examples], self._owners))
        draws = iter(noise[examples:].tolist())

        chosen: list[tuple[int, int]] = []
        open_identities = list(range(len(groups_left)))
        while len(open_identities) >= self._identities:
            step = [_take(open_identities, next(draws)) for _ in range(self._identities)]
            for identity in step:
                groups_left[identity] -= 1
                chosen.append((identity, groups_left[identity]))
            open_identities += [identity for identity in step if groups_left[identity]]

        owners, groups = np.array(chosen).T[:, :, None]
        starts = np.cumsum(self._counts) - self._counts
        places = (groups * size + np.arange(size)) % self._counts[owners]
        return shuffled[starts[owners] + places].reshape(-1, self.batch_size)


def _noise(seed: int, epoch: int, count: int) -> np.ndarray:
    """Hashes, not NumPy's generators, whose streams may change between a run's start and its resumption."""
    golden = np.uint64(0x9E3779B97F4A7C15)
    key = _mix(_mix(np.array([seed], np.uint64) + golden) + np.uint64(epoch))
    return _mix(key + golden * np.arange(1, count + 1, dtype=np.uint64))


def _take(items: list[int], draw: int) -> int:
    place = draw % len(items)
    items[place], items[-1] = items[-1], items[place]
    return items.pop()
