"""Prints a checksum of products, convolutions and sums whose stock forms follow a CPU's number of threads."""

import json
import sys
import zlib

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


def convolution(rng, large):
    """A random one, and its two inputs."""
    axes, groups = rng.choice([1, 2, 2, 2, 3]), int(rng.choice([1, 1, 1, 2, 20]))
    inputs, outputs = rng.choice([1, 3, 16, 40] if groups == 1 else [1, 2], 2)
    sizes = rng.integers(1, [9, 9, 9] if not large else [[3000], [40, 40], [12, 12, 12]][axes - 1])[:axes] + 2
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


def product(rng, large):
    sizes = dict(zip("bmn", rng.choice([1, 2, 7, 48, 200] if large else [1, 2, 7], 3), strict=True))
    sizes |= {"b": min(sizes["b"], 2), "k": rng.choice([3, 700, 12000] if large else [1, 9])}
    left, right, result = ("".join(rng.permutation(list(axes))) for axes in ("bmk", "bkn", "bmn"))
    shapes = [tuple(sizes[axis] for axis in axes) for axes in (left, right)]
    return lambda x, y: jnp.einsum(f"{left},{right}->{result}", x, y), shapes


def total(rng, large):
    shape = rng.permutation([int(rng.choice([1, 4, 16])), int(rng.choice([3, 33])), 5000 if large else 5]).tolist()
    axes = tuple(rng.permutation(3)[: rng.integers(1, 4)].tolist())
    return lambda x, y: (x * y).sum(axes), (shape, shape)


def case(seed, *, large, dtype=np.float32):
    rng = np.random.default_rng(seed)
    fn, shapes = (convolution, product, total)[seed % 3](rng, large)
    inputs = [
        rng.normal(size=shape) + (1j * rng.normal(size=shape) if dtype == np.complex64 else 0) for shape in shapes
    ]
    return with_gradients(fn), [x.astype(dtype) for x in inputs]


if __name__ == "__main__":
    run = repeatable if sys.argv[1] == "repeatable" else lambda fn, *inputs: jax.jit(fn)(*inputs)
    cases = (case(seed, large=True) for seed in range(int(sys.argv[2])))
    print(json.dumps([[zlib.crc32(np.asarray(x).tobytes()) for x in run(fn, *inputs)] for fn, inputs in cases]))
