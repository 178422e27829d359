"""A depthwise convolution for CPUs, where XLA's grouped one is several times slower than adding shifted copies."""

from typing import Any

import jax
import jax.numpy as jnp


def depthwise_conv(x: jax.Array, kernel: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
    """Stands in for `jax.lax.conv_general_dilated` in a depthwise `nnx.Conv` of odd size, stride 1 and same padding."""
    if jax.default_backend() != "cpu":
        return jax.lax.conv_general_dilated(x, kernel, *args, **kwargs)
    wide = jnp.promote_types(x.dtype, jnp.float32)
    return _shifted_sum(x.astype(wide), kernel[:, :, 0].astype(wide)).astype(x.dtype)


@jax.custom_vjp
def _shifted_sum(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`x` is `[batch, height, width, channels]` and `kernel` is `[size, size, channels]`."""
    size, (height, width) = len(kernel), x.shape[1:3]
    # The barriers keep XLA from recomputing the neighbouring layers once per shift.
    padded = jax.lax.optimization_barrier(_padded(x, size))
    total = sum(padded[:, i : i + height, j : j + width] * kernel[i, j] for i in range(size) for j in range(size))
    return jax.lax.optimization_barrier(total)


def _gradients(inputs: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = inputs
    size = len(kernel)
    padded = _padded(x, size)

    def at_offset(offset: jax.Array) -> jax.Array:
        shifted = jax.lax.dynamic_slice_in_dim(padded, offset // size, x.shape[1], axis=1)
        shifted = jax.lax.dynamic_slice_in_dim(shifted, offset % size, x.shape[2], axis=2)
        return (shifted * cotangent).sum((1, 2))

    # The batch is summed outside the loop, so that devices exchange their sums once.
    kernel_gradient = jax.lax.map(at_offset, jnp.arange(size * size)).sum(1)
    return _shifted_sum(cotangent, kernel[::-1, ::-1]), kernel_gradient.reshape(kernel.shape)


def _padded(x: jax.Array, size: int) -> jax.Array:
    return jnp.pad(x, ((0, 0), (size // 2, size // 2), (size // 2, size // 2), (0, 0)))


_shifted_sum.defvjp(lambda x, kernel: (_shifted_sum(x, kernel), (x, kernel)), _gradients)
