"""Random products, convolutions and sums, and a way to run them in the forms that `exact=` gives them."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxpar.backend._repeatable import repeatable_options
from jaxpar.exact._sealing import flat_program


def repeatable(fn, *inputs):
    jaxpr, constants, _ = flat_program(fn, inputs, "cpu", 1)
    run = jax.jit(lambda *inputs: jax.core.eval_jaxpr(jaxpr, (), *inputs), compiler_options=repeatable_options("cpu"))
    return run(*constants, *inputs)


def with_gradients(fn):
    def both(x, y):
        result, backward = jax.vjp(fn, x, y)
        return [result, *backward(jnp.sin(result))]

    return both


def convolution(rng):
    """A random one, and its two inputs."""
    axes, groups = rng.choice([1, 2, 2, 2, 3]), int(rng.choice([1, 1, 1, 2, 20]))
    inputs, outputs = rng.choice([1, 3, 16, 40] if groups == 1 else [1, 2], 2)
    sizes = rng.integers(1, [9, 9, 9])[:axes] + 2
    taps, gaps = rng.integers(1, 4, axes), rng.integers(1, 3, axes)
    options = {
        "window_strides": rng.integers(1, 3, axes).tolist(),
        "padding": [
            (int(gap * (tap - 1) - rng.integers(2)), int(rng.integers(3))) for tap, gap in zip(taps, gaps, strict=True)
        ],
        "lhs_dilation": rng.choice([1, 1, 2], axes).tolist(),
        "rhs_dilation": gaps.tolist(),
        "feature_group_count": groups,
    }
    shapes = (int(rng.integers(1, 9)), inputs * groups, *sizes), (outputs * groups, inputs, *taps)
    return lambda x, kernel: jax.lax.conv_general_dilated(x, kernel, **options), shapes


def product(rng):
    sizes = dict(zip("bmn", rng.choice([1, 2, 7], 3), strict=True))
    sizes |= {"b": min(sizes["b"], 2), "k": rng.choice([1, 9])}
    left, right, result = ("".join(rng.permutation(list(axes))) for axes in ("bmk", "bkn", "bmn"))
    shapes = [tuple(sizes[axis] for axis in axes) for axes in (left, right)]
    return lambda x, y: jnp.einsum(f"{left},{right}->{result}", x, y), shapes


def total(rng):
    shape = rng.permutation([int(rng.choice([1, 4, 16])), int(rng.choice([3, 33])), 5]).tolist()
    axes = tuple(rng.permutation(3)[: rng.integers(1, 4)].tolist())
    return lambda x, y: (x * y).sum(axes), (shape, shape)


def case(seed, *, dtype=np.float32):
    rng = np.random.default_rng(seed)
    fn, shapes = (convolution, product, total)[seed % 3](rng)
    inputs = [
        rng.normal(size=shape) + (1j * rng.normal(size=shape) if dtype == np.complex64 else 0) for shape in shapes
    ]
    return with_gradients(fn), [x.astype(dtype) for x in inputs]
