"""Ready-made samplers: batches of a few identities, and batches with a budget of tokens."""

import logging
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxpar._errors import InputError, check_count
from jaxpar.data._order import GOLDEN, Permutation, hashed, scrambled

_log = logging.getLogger("jaxpar")

_MOST_CANDIDATES = 1024  # Choosing the buckets takes memory quadratic in the lengths considered.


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
        """Returns indices of shape `[steps, batch_size]`, with an identity's examples side by side."""
        examples, size = len(self._owners), self._per_identity
        groups_left = np.maximum(self._counts // size, 1).tolist()
        noise = scrambled(hashed(seed, epoch) + GOLDEN * np.arange(1, examples + sum(groups_left) + 1, dtype=np.uint64))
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


def _take(items: list[int], draw: int) -> int:
    place = draw % len(items)
    items[place], items[-1] = items[-1], items[place]
    return items.pop()


class TokenBudgetSampler:
    """A `sampler` that sorts a pool of examples by length and fills each batch up to a budget of tokens.

    Lengths are rounded up to a few buckets, and each bucket has one number of rows, so there are at most
    `len(shapes)` compilations. Give the trainer this sampler's `batch_size` or more, and a `collate` function that pads
    to `padded_length(longest)`. The steps depend on the lengths, the seed and the epoch alone, not on hosts or devices.

    Args:
        lengths: The tokens of each example.
        max_tokens: The most tokens in one step, on all devices together, padding included.
        max_rows: The most examples in one step.
        buckets: The padded lengths, or at most how many to choose so that padding is least.
        row_multiple: Rows are rounded down to a multiple of this, where that many fit, so that devices share evenly.
        pool: How many examples are sorted together; None sorts all of them.
        min_length: Shorter examples are left out.
        max_length: Longer examples are left out. `evaluate` and `predict` refuse a sampler that leaves any out.
        shuffle: Whether each epoch draws new pools and takes their batches in a random order.

    Attributes:
        shapes: The `(rows, length)` of each bucket.
        batch_size: The most rows in any of them.
        left_out: The indices of the examples outside the length limits.
    """

    def __init__(
        self,
        lengths: ArrayLike,
        *,
        max_tokens: int,
        max_rows: int | None = None,
        buckets: int | Sequence[int] = 8,
        row_multiple: int = 1,
        pool: int | None = 10_000,
        min_length: int = 0,
        max_length: int | None = None,
        shuffle: bool = True,
    ) -> None:
        check_count("max_tokens", max_tokens)
        check_count("max_rows", max_rows, optional=True)
        check_count("row_multiple", row_multiple)
        check_count("pool", pool, optional=True)
        self._lengths = _checked(lengths)
        self._kept, self.left_out = _within(self._lengths, min_length, max_length)
        self._pool, self._shuffle = pool or len(self._kept), shuffle

        kept = np.maximum(self._lengths[self._kept], 1)
        most_rows = min(max_rows or len(kept), self._pool, len(kept))
        if not isinstance(buckets, Sequence | np.ndarray):
            check_count("buckets", buckets)
            # Each bucket costs a compilation, which little data can't repay.
            steps = max(kept.sum() / max_tokens, len(kept) / most_rows)
            buckets = _best_buckets(kept, min(buckets, math.ceil(steps / 2)))
        self._buckets = _checked_buckets(buckets, max_tokens, int(kept.max()), int(self._kept[kept.argmax()]))

        fitting = max_tokens // self._buckets
        rounded = np.where(fitting < row_multiple, fitting, fitting - fitting % row_multiple)
        self._rows = np.minimum(rounded, most_rows)
        self.shapes = list(zip(self._rows.tolist(), self._buckets.tolist(), strict=True))
        self.batch_size = self.shapes[0][0]

    def __call__(self, seed: int, epoch: int) -> list[np.ndarray]:
        """Returns one array of indices for each step."""
        order = self._kept[self._order(len(self._kept), seed, 2 * epoch)]
        steps: list[np.ndarray] = []
        for number, start in enumerate(range(0, len(order), self._pool)):
            steps += self._batches(order[start : start + self._pool], descending=number % 2 == 1)
        return [steps[place] for place in self._order(len(steps), seed, 2 * epoch + 1)]

    def padded_length(self, length: int) -> int:
        """The length that `collate` should pad to, if the longest example of a batch has `length` tokens."""
        if length > self._buckets[-1]:
            raise InputError(
                f"A sequence has {length} tokens, but this sampler's longest bucket holds {self._buckets[-1]}. "
                "If two samplers share a collate function, give both the same buckets."
            )
        return int(self._buckets[np.searchsorted(self._buckets, length)])

    def padded_rows(self, indices: np.ndarray) -> int:
        """The rows that the trainer pads a step to."""
        return int(self._rows[np.searchsorted(self._buckets, self._lengths[indices].max())])

    def padding(self, seed: int = 0, epoch: int = 0) -> float:
        """The share of an epoch's tokens that are padding, whole padded rows included."""
        steps = self(seed, epoch)
        computed = sum(self.padded_rows(step) * self.padded_length(self._lengths[step].max()) for step in steps)
        return float(1 - self._lengths[self._kept].sum() / computed)

    def _order(self, count: int, seed: int, stream: int) -> np.ndarray:
        return Permutation(count, seed, stream).between(0, count) if self._shuffle else np.arange(count)

    def _batches(self, pool: np.ndarray, descending: bool) -> list[np.ndarray]:
        """Pools go up and down in turn, so that without shuffling, lengths don't jump where two meet."""
        # Sorting by bucket pads as little as sorting by length, and leaves a batch's examples more varied.
        bucket = np.searchsorted(self._buckets, self._lengths[pool])
        order = np.argsort(-bucket if descending else bucket, kind="stable")
        pool, room = pool[order], self._rows[bucket[order]]
        batches, start = [], 0
        while start < len(pool):
            allowed = np.minimum.accumulate(room[start : start + room[start]])
            count = int(np.sum(allowed > np.arange(len(allowed))))
            batches.append(pool[start : start + count])
            start += count
        return batches


def _checked(lengths: ArrayLike) -> np.ndarray:
    lengths = np.asarray(lengths)
    if lengths.ndim != 1 or not lengths.size or lengths.dtype.kind not in "iu" or lengths.min() < 0:
        raise InputError(
            "TokenBudgetSampler needs one length per example, each a whole number of at least 0, but got "
            f"{lengths.dtype} values of shape {lengths.shape}."
        )
    return lengths.astype(np.int64)


def _within(lengths: np.ndarray, least: int, most: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The indices inside the limits, and those outside."""
    check_count("min_length", least, 0)
    check_count("max_length", most, max(least, 1), optional=True)
    inside = (lengths >= least) & (lengths <= (most or math.inf))
    limits = f"min_length={least} and max_length={most}"
    if not inside.any():
        raise InputError(f"{limits} leave no example: the lengths are {lengths.min()} to {lengths.max()}. Widen them.")
    if not inside.all():
        _log.warning("%s leave out %d of %d examples.", limits, np.sum(~inside), len(lengths))
    return np.flatnonzero(inside), np.flatnonzero(~inside)


def _checked_buckets(buckets: Sequence[int], max_tokens: int, longest: int, its_index: int) -> np.ndarray:
    for bucket in buckets:
        check_count("Each of buckets", bucket)
    example = f"Example {its_index} has {longest} tokens"
    if longest > max_tokens:
        raise InputError(
            f"{example}, more than max_tokens={max_tokens}. Raise that, cut the example or set max_length."
        )
    if longest > max(buckets, default=0):
        raise InputError(f"{example}, more than any of buckets={list(buckets)}. Add a longer one or set max_length.")
    if max(buckets) > max_tokens:
        raise InputError(f"A bucket of {max(buckets)} tokens doesn't fit max_tokens={max_tokens}. Raise that.")
    return np.unique(buckets)


def _best_buckets(lengths: np.ndarray, most: int) -> list[int]:
    """The `most` padded lengths under which the fewest tokens are computed, by dynamic programming."""
    values, counts = np.unique(lengths, return_counts=True)
    candidates = np.linspace(0, len(values) - 1, min(len(values), _MOST_CANDIDATES)).round().astype(int)
    values, covered = values[candidates], np.cumsum(counts)[candidates]
    # added[i, j]: the tokens in a bucket that ends at values[j], after one that ended at values[i].
    added = np.where(covered > covered[:, None], (covered - covered[:, None]) * values, np.inf)
    cost, previous = covered * values, []
    for _ in range(min(most, len(values)) - 1):
        totals = cost[:, None] + added
        cost = totals.min(0)
        previous.append(totals.argmin(0))
    ends = [len(values) - 1]
    for best in reversed(previous):
        ends.append(best[ends[-1]])
    return values[ends[::-1]].tolist()
