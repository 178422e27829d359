"""A variance from one sum across devices, even where the mean is far from 0.

mean(x²) - mean(x)² is mostly rounding once the mean is a few thousand deviations. Subtracting the mean first would take
a second all-reduce. So each row measures its own mean and variance, and the rows' means and their squares are added up
in *pieces* of so few bits that those sums are exact.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxpar.parallel import ratio

_PIECE_BITS = 8
MOST_ROWS = 2**15
"""The sum of so many pieces of about one size still fits float32's 24 bits."""


def moments_of_rows(
    x: jax.Array, within: tuple[int, ...], add_rows: Callable[[jax.Array], jax.Array], rows: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The mean and the biased variance of `x`, with no gradient.

    Args:
        within: The axes that hold one row's elements.
        add_rows: For arrays of one value for each row, stacked on a new leading axis: their sums over the real rows.
        rows: How many those are.
    """
    x = jax.lax.stop_gradient(x)
    own = x.mean(within, keepdims=True)
    *leading, last = _pieces(own)
    sums = add_rows(jnp.stack([*leading, last + jnp.square(x - own).mean(within, keepdims=True)]))

    centre = ratio(sums[0] + sums[1] + sums[2], rows)
    # Piece by piece and from the largest down, so that all which cancels does so before anything is rounded.
    excess = sums - rows * jnp.stack(_pieces(centre))
    offset, squares = (ratio(excess[at] + excess[at + 1] + excess[at + 2], rows) for at in (0, 3))
    return centre + offset, jnp.maximum(squares - (2 * centre + offset) * offset, 0)


def _pieces(x: jax.Array) -> list[jax.Array]:
    """Three arrays that add up to `x`, then three that add up to 40 bits of its square. Only each third is long."""
    head, near, square_head, square_near = (
        jax.lax.reduce_precision(value, jnp.finfo(x.dtype).nexp, bits - 1)
        for value in (x, x * x)
        for bits in (_PIECE_BITS, 2 * _PIECE_BITS)
    )
    tail = x - head
    square_rest = (head * head - square_near) + 2 * head * tail + tail * tail  # Only the last product is rounded.
    return [head, near - head, x - near, square_head, square_near - square_head, square_rest]


@jax.custom_jvp
def with_gradient_of(formula: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, which is a more precise result of `formula`. The compiler drops the formula's own computation."""
    return value


with_gradient_of.defjvp(lambda primals, tangents: (with_gradient_of(*primals), tangents[0]))
