"""A digest of an array, computed where it lies, so that an array which hasn't changed needn't leave the devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec


def can_digest(array: object) -> bool:
    if not isinstance(array, jax.Array) or not isinstance(array.sharding, NamedSharding):
        return False
    is_real = jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)
    return is_real and jax.dtypes.itemsize_bits(array.dtype) in (8, 16, 32, 64)


def digest(array: jax.Array) -> str:
    """64 bits, on all hosts together. They are sums of integers, so they are the same however the array is split."""
    assert isinstance(array.sharding, NamedSharding)
    with jax.enable_x64(array.dtype.itemsize == 8):
        return np.asarray(_sums(NamedSharding(array.sharding.mesh, PartitionSpec()))(array)).tobytes().hex()


@functools.lru_cache(maxsize=8)
def _sums(replicated: NamedSharding) -> jax.stages.Wrapped:
    def sums(array: jax.Array) -> jax.Array:
        bits = jax.lax.bitcast_convert_type(array, f"uint{min(32, 8 * array.dtype.itemsize)}").astype(jnp.uint32)
        places = jnp.zeros((), jnp.uint32)
        for axis, size in enumerate(bits.shape):
            places = places * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, bits.shape, axis)
        return jnp.stack(
            [_mixed(bits ^ _mixed(places + np.uint32(seed))).sum(dtype=jnp.uint32) for seed in (1, 1 << 31)]
        )

    return jax.jit(sums, out_shardings=replicated)


def _mixed(x: jax.Array) -> jax.Array:
    """MurmurHash3's last step: each bit of the result depends on all of `x`'s, and no two give the same."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * np.uint32(factor)
    return x ^ (x >> 16)
