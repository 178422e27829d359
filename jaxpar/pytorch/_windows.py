"""Convolutions, pooling and resizing, in any number of dimensions. They work, and answer, with the channels last."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpar.pytorch._values import ChannelsLast, Untranslatable, channels_last


def _each(sizes: Any, count: int) -> list[int]:
    return np.broadcast_to(sizes, count).tolist()


def convolution(site: Any, x: Any, weight: jax.Array, bias: Any, *settings: Any) -> ChannelsLast:
    (x, weight, bias), count = site.cast(channels_last(x), weight, bias), weight.ndim - 2
    *sizes, is_transposed, extra, groups = settings
    (strides, padding, gaps), ones = (_each(each, count) for each in sizes), [1] * count
    edges = [(each, each) for each in padding]
    is_pointwise = math.prod(weight.shape[2:]) == 1 == groups and not any(padding) and not is_transposed
    if is_pointwise and site.convolution is not jax.lax.conv_general_dilated:  # A CPU is slow to transpose a kernel.
        x = jax.lax.slice(x, [0] * x.ndim, x.shape, [1, *strides, 1])
        y = jnp.tensordot(x, weight.reshape(weight.shape[:2]), (-1, -1))
        return ChannelsLast(y if bias is None else y + bias)
    if is_transposed:  # It is a convolution over the spread input, with the kernel turned around.
        by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(jax.lax.collapse(by_group, 0, 2), tuple(range(2, weight.ndim)))
        full = [gap * (size - 1) - own for gap, size, own in zip(gaps, weight.shape[2:], padding, strict=True)]
        edges = [(each, each + more) for each, more in zip(full, _each(extra, count), strict=True)]
    inner, kernel = tuple(range(1, count + 1)), weight.transpose(*range(2, weight.ndim), 1, 0)
    numbers = jax.lax.ConvDimensionNumbers(
        (0, count + 1, *inner), (count + 1, count, *range(count)), (0, count + 1, *inner)
    )
    y = site.convolution(
        x,
        kernel,
        ones if is_transposed else strides,
        edges,
        lhs_dilation=strides if is_transposed else ones,
        rhs_dilation=gaps,
        dimension_numbers=numbers,
        feature_group_count=groups,
        precision=None,
    )
    return ChannelsLast(y if bias is None else y + bias)


def _spatial(count: int, fn: Callable[..., jax.Array]) -> Callable[..., Any]:
    """PyTorch's pools also take one example with no axis of rows."""

    def operation(site: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(x, ChannelsLast) and x.ndim == count + 1:
            return fn(x[..., None], *args, **kwargs)[..., 0]
        return ChannelsLast(fn(channels_last(x), *args, **kwargs))

    return operation


def _pooled(x: Any, start: Any, combine: Any, size: Any, stride: Any, padding: Any, ceil_mode: bool) -> Any:
    count, edges = x.ndim - 2, []
    sizes, strides = _each(size, count), _each(stride or size, count)
    for length, window, step, own in zip(x.shape[1:-1], sizes, strides, _each(padding, count), strict=True):
        steps = (math.ceil if ceil_mode else math.floor)((length + 2 * own - window) / step)
        steps -= ceil_mode and steps * step >= length + own  # No window starts in the padding at the end.
        edges.append((own, max(steps * step + window - length - own, 0)))
    return jax.lax.reduce_window(x, start, combine, (1, *sizes, 1), (1, *strides, 1), [(0, 0), *edges, (0, 0)])


def _max_pool(
    x: jax.Array, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Any:
    if np.max(dilation) > 1:
        raise Untranslatable("is dilated. Use a max pool with dilation=1")
    return _pooled(x, -np.inf, jax.lax.max, size, stride, padding, ceil_mode)


def _average_pool(
    x: jax.Array,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> jax.Array:
    sums, count = _pooled(x, 0.0, jax.lax.add, size, stride, padding, ceil_mode), x.ndim - 2
    counts = []
    for axis, (window, step, own) in enumerate(
        zip(*(_each(n, count) for n in (size, stride or size, padding)), strict=True), 1
    ):
        starts, room = step * np.arange(sums.shape[axis]) - own, own * count_include_pad
        counts.append(np.minimum(starts + window, x.shape[axis] + room) - np.maximum(starts, -room))
    return sums / (divisor_override or functools.reduce(np.multiply.outer, counts)[..., None].astype(x.dtype))


def _mixed(x: jax.Array, matrices: Sequence[np.ndarray]) -> jax.Array:
    """Multiplies each spatial axis by its `[new, old]` matrix."""
    for axis, matrix in enumerate(matrices, 1):
        x = jnp.moveaxis(jnp.tensordot(x, matrix.astype(x.dtype), (axis, 1), precision="highest"), -1, axis)
    return x


def _cells(old: int, new: int) -> np.ndarray:
    """`[new, old]`: which entries each cell of an adaptive pool has."""
    edges, places = np.arange(new + 1)[:, None] * old, np.arange(old)
    return (places >= edges[:-1] // new) & (places < -(-edges[1:] // new))


def _adaptive_average(x: jax.Array, sizes: Sequence[int]) -> jax.Array:
    return _mixed(x, [cells / cells.sum(1, keepdims=True) for cells in map(_cells, x.shape[1:-1], sizes)])


def _adaptive_max(x: jax.Array, sizes: Sequence[int]) -> jax.Array:
    for axis, new in reversed(list(enumerate(sizes, 1))):  # Of equal values, only the first gets a gradient.
        parts = [
            jax.lax.slice_in_dim(x, at[0], at[-1] + 1, axis=axis)
            for at in map(np.flatnonzero, _cells(x.shape[axis], new))
        ]
        x = jnp.concatenate([jnp.take_along_axis(own, own.argmax(axis, keepdims=True), axis) for own in parts], axis)
    return x


def _targets(x: jax.Array, sizes: Any, factors: Sequence[Any]) -> list[tuple[int, int, float]]:
    """For each axis: its old size, its new size, and the step between new entries, counted in old ones."""
    olds, factors = x.shape[1:-1], factors[0] if factors and isinstance(factors[0], list) else factors
    factors = [*factors, *[0] * len(olds)][: len(olds)]
    news = sizes or [math.floor(old * factor) for old, factor in zip(olds, factors, strict=True)]
    return [
        (old, new, 1 / factor if factor else old / new) for old, new, factor in zip(olds, news, factors, strict=True)
    ]


def _nearest(offset: float, x: jax.Array, sizes: Any, *factors: Any) -> jax.Array:
    for axis, (old, new, step) in enumerate(_targets(x, sizes, factors), 1):
        places = np.minimum((np.float32(np.arange(new) + offset) * np.float32(step)).astype(int), old - 1)
        is_repeat = new % old == 0 and (places == np.arange(new) // (new // old)).all()
        x = jnp.repeat(x, new // old, axis) if is_repeat else jnp.take(x, places, axis, mode="clip")
    return x


def _interpolated(is_cubic: bool, x: jax.Array, sizes: Any, align_corners: bool, *factors: Any) -> jax.Array:
    def matrix(old: int, new: int, step: float) -> np.ndarray:
        centres = np.linspace(0, old - 1, new) if align_corners else (np.arange(new) + 0.5) * step - 0.5
        taps = np.floor(centres)[:, None] + np.arange(-1, 3)
        far = np.abs(taps - centres[:, None])
        cubic = np.where(far <= 1, (1.25 * far - 2.25) * far**2 + 1, -0.75 * (((far - 5) * far + 8) * far - 4))
        weights = cubic if is_cubic else np.maximum(1 - far, 0)
        return ((taps.clip(0, old - 1)[..., None] == np.arange(old)) * weights[..., None]).sum(1)

    return _mixed(x, [matrix(*each) for each in _targets(x, sizes, factors)])


def _with_no_indices(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: (operation(*args, **kwargs), None)


WINDOWS: dict[str, Callable[..., Any]] = {
    **{f"max_pool{n}d_with_indices": _with_no_indices(_spatial(n, _max_pool)) for n in (2, 3)},
    **{f"adaptive_max_pool{n}d": _with_no_indices(_spatial(n, _adaptive_max)) for n in (2, 3)},
    **{f"avg_pool{n}d": _spatial(n, _average_pool) for n in (2, 3)},
    **{f"_adaptive_avg_pool{n}d": _spatial(n, _adaptive_average) for n in (2, 3)},
    **{f"upsample_nearest{n}d": _spatial(n, functools.partial(_nearest, 0)) for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": _spatial(n, functools.partial(_nearest, 0.5)) for n in (1, 2, 3)},
    "upsample_linear1d": _spatial(1, functools.partial(_interpolated, False)),
    "upsample_bilinear2d": _spatial(2, functools.partial(_interpolated, False)),
    "upsample_trilinear3d": _spatial(3, functools.partial(_interpolated, False)),
    "upsample_bicubic2d": _spatial(2, functools.partial(_interpolated, True)),
}
