"""Farthest-point sampling, ball query and three-neighbour interpolation, written for XLA.

Each function handles one shape; `jax.vmap` adds the batch axis. No index ever points into another shape, so a batch
that is split over devices stays split. Nothing here sorts, and ties go to the lowest index.
"""

import jax
import jax.numpy as jnp
from jax import lax

WORD = 32


def squared_distances(a: jax.Array, b: jax.Array) -> jax.Array:
    """`[m, 3]` and `[n, 3]` give `[m, n]`.

    Differences, not a matrix product: those fuse into their consumer, give exactly 0 for equal points, and are not
    rounded to 10 bits by a GPU's tensor cores.
    """
    x, y, z = (jnp.square(a[:, None, axis] - b[None, :, axis]) for axis in range(3))
    return x + y + z


def take(values: jax.Array, indices: jax.Array) -> jax.Array:
    """The rows of `values` at `indices`, with no bounds check."""
    return values.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def farthest_points(xyz: jax.Array, count: int, first: jax.Array) -> jax.Array:
    """The indices of `count` points: `first`, then always the one farthest from those before it.

    Once every distinct point is taken, the rest are index 0.
    """

    def choose(carry: tuple[jax.Array, jax.Array], _: None) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        nearest, latest = carry
        nearest = jnp.minimum(nearest, squared_distances(take(xyz, latest[None]), xyz)[0])
        return (nearest, lax.argmax(nearest, 0, jnp.int32)), latest

    start = jnp.full_like(xyz[:, 0], jnp.inf), jnp.asarray(first, jnp.int32)
    return lax.scan(choose, start, length=count)[1]


def ball_query(xyz: jax.Array, centres: jax.Array, radius: float, size: int) -> jax.Array:
    """For each centre, the `size` lowest indices of points within `radius`: `[centres, size]`.

    A short group is filled with its first member, and an empty one with index 0.

    A ball is held as a bit per point. Its k-th member is found by counting bits: first the word, then the bit.
    """
    padded = jnp.pad(xyz, ((0, -len(xyz) % WORD), (0, 0)), constant_values=jnp.inf)
    inside = (squared_distances(centres, padded) <= radius**2).reshape(len(centres), -1, WORD)
    words = (inside.astype(jnp.uint32) << jnp.arange(WORD, dtype=jnp.uint32)).sum(-1, dtype=jnp.uint32)
    counts = _count_bits(words)
    ends = jnp.cumsum(counts, -1, dtype=jnp.int32)
    members = ends[:, -1:]

    rank = jnp.arange(size, dtype=jnp.int32)
    rank = jnp.where(rank < members, rank, 0)
    word = (ends[:, :-1, None] <= rank[:, None, :]).sum(1, dtype=jnp.int32)
    bit = _nth_set_bit(jax.vmap(take)(words, word), rank - jax.vmap(take)(ends - counts, word))
    return jnp.where(members > 0, word * WORD + bit, 0)


def _count_bits(words: jax.Array) -> jax.Array:
    return lax.population_count(words).astype(jnp.int32)


def _nth_set_bit(words: jax.Array, n: jax.Array) -> jax.Array:
    """By bisection: the highest position that has at most `n` set bits below it."""
    position = jnp.zeros_like(words)
    for stride in (16, 8, 4, 2, 1):
        below = _count_bits(words & ((1 << (position + stride)) - 1))
        position = jnp.where(below <= n, position + stride, position)
    return position.astype(jnp.int32)


def three_nearest(xyz: jax.Array, coarse_xyz: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each point's three nearest coarse points (all, if there are fewer): indices and squared distances."""
    distances = squared_distances(xyz, coarse_xyz)
    columns = jnp.arange(len(coarse_xyz), dtype=jnp.int32)
    indices, nearest = [], []
    for _ in range(min(3, len(coarse_xyz))):
        indices.append(lax.argmin(distances, 1, jnp.int32))
        nearest.append(distances.min(1))
        distances = jnp.where(columns == indices[-1][:, None], jnp.inf, distances)
    return jnp.stack(indices, 1), jnp.stack(nearest, 1)


def interpolate(xyz: jax.Array, coarse_xyz: jax.Array, coarse_features: jax.Array) -> jax.Array:
    """Features at `xyz`: the mean of the three nearest coarse points', weighted by 1 / (squared distance + 1e-8)."""
    neighbours, distances = three_nearest(xyz, coarse_xyz)
    weights = 1 / (distances + 1e-8)
    weights = (weights / weights.sum(1, keepdims=True)).astype(coarse_features.dtype)
    first, *others = (weights[:, [i]] * take(coarse_features, neighbours[:, i]) for i in range(neighbours.shape[1]))
    return sum(others, first)
