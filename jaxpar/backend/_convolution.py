"""A 2-D convolution whose kernel gradient is a matrix product, for CPUs.

XLA computes that gradient as a convolution of transposed activations, which takes a CPU half of a small ResNet's step,
and over ten times as long inside a loop. Here the derivative is stated as a product, and JAX transposes it. Unlike a
custom VJP, that keeps forward mode working.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

_CHUNK_ELEMENTS = 1 << 16  # With its shifted copies, a chunk stays in a core's cache.
_NARROW = 16  # Up to this many output channels, XLA picks a convolution that is slow on few input channels.
CHANNELS_LAST = jax.lax.conv_dimension_numbers((1,) * 4, (1,) * 4, ("NHWC", "HWIO", "NHWC"))


class _Geometry(NamedTuple):
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    devices: int


@dataclass(frozen=True)
class CpuConvolution:
    """Stands in for `jax.lax.conv_general_dilated` in a Flax layer, and leaves to it all but plain images."""

    devices: int  # Those that share the rows which the traced code sees.

    def __call__(self, x: jax.Array, kernel: jax.Array, strides: Sequence[int], padding: Any, **options: Any) -> Any:
        dilations = [*(options.get("lhs_dilation") or ()), *(options.get("rhs_dilation") or ())]
        is_plain = (
            options.get("dimension_numbers") == CHANNELS_LAST
            and x.dtype == kernel.dtype
            and jnp.issubdtype(x.dtype, jnp.floating)
            and len(x) % self.devices == 0
            and all(factor == 1 for factor in (*dilations, options.get("feature_group_count", 1)))
            and all(options.get(name) is None for name in ("preferred_element_type", "out_sharding"))
        )
        if not is_plain:
            return jax.lax.conv_general_dilated(x, kernel, strides, padding, **options)
        if isinstance(padding, str):
            padding = jax.lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], strides, padding)
        geometry = _Geometry(tuple(strides), tuple((a, b) for a, b in padding), self.devices)
        y = jax.eval_shape(lambda: _stock(x, kernel, geometry, "HWIO"))
        # XLA swaps a kernel with an image that is smaller, and then runs twenty times slower.
        is_small = 0 < min(math.prod(x.shape[1:3]), math.prod(y.shape[1:3])) < math.prod(kernel.shape[:2])
        return (_as_product if is_small else _convolve)(x, kernel, geometry)


def _stock(x: jax.Array, kernel: jax.Array, geometry: _Geometry, layout: str) -> jax.Array:
    layouts = ("NHWC", layout, "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, geometry.strides, geometry.padding, dimension_numbers=layouts)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _convolve(x: jax.Array, kernel: jax.Array, geometry: _Geometry) -> jax.Array:
    height, _, inputs, outputs = kernel.shape
    y = jax.eval_shape(lambda: _stock(x, kernel, geometry, "HWIO"))
    if x.size and y.size and height * inputs <= outputs <= _NARROW:  # A small network's first layer.
        return _as_product(x, kernel, geometry)
    return _stock(x, kernel, geometry, "HWIO")


@functools.partial(_convolve.defjvp, symbolic_zeros=True)
def _derivative(geometry: _Geometry, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, kernel), (x_change, kernel_change) = primals, tangents
    y, parts = _convolve(x, kernel, geometry), []
    if not isinstance(x_change, SymbolicZero):
        # Swapped, so that the transpose has the one kernel layout that is fast inside a loop too.
        parts.append(_stock(x_change, kernel.swapaxes(2, 3), geometry, "HWOI"))
    if not isinstance(kernel_change, SymbolicZero):
        chunks = max(x.size, y.size) // geometry.devices // max(_CHUNK_ELEMENTS, kernel.size)
        parts.append(_in_chunks(x, kernel_change, geometry, chunks) if x.size and y.size else jnp.zeros_like(y))
    return y, sum(parts[1:], parts[0])


@functools.partial(jax.jit, static_argnums=(2, 3))
def _in_chunks(x: jax.Array, kernel: jax.Array, geometry: _Geometry, most_chunks: int) -> jax.Array:
    """Each device loops over its own rows with its own copy of the kernel, so the gradients meet only at the end."""
    devices, rows = geometry.devices, len(x) // geometry.devices
    by_device = x.reshape(devices, rows, *x.shape[1:])
    chunks = max(count for count in range(1, min(most_chunks, rows) + 1) if rows % count == 0) if most_chunks else 1
    copies = jnp.broadcast_to(kernel, (devices, *kernel.shape))

    def product(number: jax.Array | int) -> jax.Array:
        # Cut here: to reshape `x` for the loop, XLA would compute it a second time.
        cut = by_device.reshape(devices, chunks, -1, *x.shape[1:])
        chunk = jax.lax.dynamic_index_in_dim(cut, number, 1, keepdims=False)
        return jax.vmap(lambda own, copy: _as_product(own, copy, geometry))(chunk, copies)

    # The shifted copies aren't kept for the backward pass, except under JAX's next remat, which can't be transposed.
    if not jax.config.values.get("jax_remat3"):
        product = jax.checkpoint(product, prevent_cse=False)
    y = jax.lax.map(product, jnp.arange(chunks)) if chunks > 1 else product(0)[None]
    return jax.lax.collapse(y.swapaxes(0, 1).reshape(devices, rows, *y.shape[3:]), 0, 2)


def _as_product(x: jax.Array, kernel: jax.Array, geometry: _Geometry) -> jax.Array:
    """Shifts `x` by the kernel's rows and the result by its columns, so a 3 x 3 needs 3 copies of each, not 9."""
    (height, width, inputs, outputs), (strides, padding, _) = kernel.shape, geometry
    if strides[1] > 1 or height * inputs <= outputs:  # Here the copies of `x` are the smaller ones.
        rows = _windows(_pad(x, *padding), 1, height, strides[0])
        patches = jnp.concatenate([patch for row in rows for patch in _windows(row, 2, width, strides[1])], -1)
        return patches @ kernel.reshape(-1, outputs)
    rows = _windows(_pad(x, padding[0], (0, 0)), 1, height, strides[0])
    by_column = jnp.concatenate(rows, -1) @ kernel.swapaxes(1, 2).reshape(height * inputs, width * outputs)
    parts = [
        _pad(part, (0, 0), (width - 1 - column, column)) for column, part in enumerate(jnp.split(by_column, width, -1))
    ]
    # Cropped once at the end, so that the transpose pads once and then copies plain slices.
    return _pad(sum(parts[1:], parts[0]), (0, 0), (padding[1][0] + 1 - width, padding[1][1] + 1 - width))


def _pad(x: jax.Array, rows: tuple[int, int], columns: tuple[int, int]) -> jax.Array:
    return jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), (*rows, 0), (*columns, 0), (0, 0, 0)])


def _windows(x: jax.Array, axis: int, count: int, stride: int) -> list[jax.Array]:
    """What each of a kernel's `count` places along `axis` sees."""
    return [jax.lax.slice_in_dim(x, start, x.shape[axis] - count + start + 1, stride, axis) for start in range(count)]
