"""PyTorch's operations that need nothing but their arguments, under ATen's names and with its parameters.

To add one, give it a row here and a case in `tests/pytorch/test_operations.py`. The caller casts a result to its type,
and takes `dtype=` out. An operation that is listed is never decomposed, so list one whose decomposition would have
another gradient at a kink, or a NaN in it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from jaxpar.pytorch._loops import while_loop
from jaxpar.pytorch._values import ChannelsLast, Selected, Untranslatable, channels_last

Array = jax.Array


def wide(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "trunc":
        return jnp.sign(x) * jnp.sign(y) * (jnp.abs(x) // jnp.abs(y))
    return jnp.floor_divide(x, y) if rounding_mode else jnp.true_divide(x, y)


def _clamp(x: Array, min: Any = None, max: Any = None) -> Array:
    """A bound of 64 bits is none. At a bound, `x` gets all of the gradient, but from PyTorch 2.14 on none or half."""
    for bound, extreme, is_beyond in ((min, jnp.maximum, jnp.less), (max, jnp.minimum, jnp.greater)):
        if bound is None or (isinstance(bound, int) and not -(2**31) <= bound < 2**31):
            continue
        if torch.__version__ < "2.14":
            x = jnp.where(is_beyond(x, bound), bound, x)
        elif isinstance(bound, Array):
            x = extreme(x, bound)
        else:
            x = jnp.where(is_beyond(x, bound) | (x == bound), bound, x)
    return x


def _elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale))


def _gelu(x: Array, approximate: str = "none") -> Array:
    return jax.nn.gelu(x, approximate=True) if approximate == "tanh" else 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


def _power(x: Any, y: Any) -> Array:
    return jnp.power(x, int(y) if isinstance(y, float) and y.is_integer() else y)


_SAME = "sin cos tan sinh cosh tanh exp expm1 log log2 log10 log1p sqrt floor ceil trunc sign reciprocal isnan isinf"
_SAME += " asin acos atan atan2 asinh acosh atanh maximum minimum fmod remainder logaddexp where"
_SAME += " logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not"

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _SAME.split()},
    **dict.fromkeys(("clone", "alias", "_to_copy", "lift_fresh_copy", "detach"), lambda x: x),
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
    "add": lambda x, y, alpha=1: jnp.add(x, y if alpha == 1 else alpha * y),
    "sub": lambda x, y, alpha=1: jnp.subtract(x, y if alpha == 1 else alpha * y),
    "mul": jnp.multiply,
    "div": _divide,
    "pow": _power,
    "neg": jnp.negative,
    "abs": lambda x: jnp.abs(x) if jnp.iscomplexobj(x) else x * jnp.sign(x),  # Its gradient at 0 is 0.
    "complex": lambda real, imaginary: real + 1j * imaginary,
    "polar": lambda size, angle: size * jnp.exp(1j * angle),
    "_conj": jnp.conj,
    "round": lambda x, decimals=0: jnp.round(x, decimals),
    "rsqrt": lambda x: jax.lax.rsqrt(x * 1.0),
    "erf": jax.scipy.special.erf,
    "clamp": _clamp,
    "copy": lambda x, source, _=False: jnp.broadcast_to(source, x.shape).astype(x.dtype),
    "masked_fill": lambda x, mask, value: jnp.where(
        mask, jnp.asarray(value).astype(wide(x).dtype if isinstance(value, float) and abs(value) > 6e4 else x.dtype), x
    ),
    "stop_gradient": jax.lax.stop_gradient,
    "sigmoid": lambda x: jax.nn.sigmoid(x * 1.0),
    "relu": jax.nn.relu,
    "leaky_relu": lambda x, negative_slope=0.01: jnp.where(x > 0, x, negative_slope * x),
    "hardtanh": lambda x, min_val=-1, max_val=1: jnp.where(x <= min_val, min_val, jnp.where(x >= max_val, max_val, x)),
    "hardsigmoid": jax.nn.hard_sigmoid,
    "hardswish": jax.nn.hard_swish,
    "elu": _elu,
    "gelu": _gelu,
    "silu": jax.nn.silu,
    "mish": jax.nn.mish,
    "softplus": lambda x, beta=1, threshold=20: jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta),
    "log_sigmoid": jax.nn.log_sigmoid,
}


def _axes(dim: Any, x: Array) -> Any:
    """An empty list means all axes, and a scalar has none to reduce."""
    return None if dim is None or dim == [] or not x.ndim else dim if isinstance(dim, int) else tuple(dim)


def _reduction(fn: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, dim=None, keepdim=False: fn(x, axis=_axes(dim, x), keepdims=keepdim)


def _total(is_mean: bool) -> Callable[..., Array]:
    def total(x: Array | Selected, dim: Any = None, keepdim: bool = False) -> Array:
        if not isinstance(x, Selected):
            return _reduction(jnp.mean if is_mean else jnp.sum)(x, dim, keepdim)
        if dim or keepdim:
            raise Untranslatable("reduces an axis of x[mask]. Keep all of x, and multiply it by the mask")
        return wide(x.or_else(0)).sum() / (x.mask.sum() * (x.array.size // x.mask.size) if is_mean else 1)

    return total


def _extreme(reduce: Callable[..., Array], find: Callable[..., Array], of_two: Any) -> Callable[..., Any]:
    def extreme(x: Array, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, jax.Array):  # `torch.max` also takes two tensors.
            return of_two(x, dim)
        if dim is None:
            return reduce(x)
        places = find(x, dim, keepdims=True)  # Of equal values, only the first gets a gradient.
        found = jnp.take_along_axis(x, places, dim), places
        return found if keepdim else [each.squeeze(dim) for each in found]

    return extreme


def _norm(x: Array, ord: float = 2, dim: Any = None, keepdim: bool = False) -> Array:
    sizes = ELEMENTWISE["abs"](wide(x))
    if math.isinf(ord) or ord == 0:
        return _reduction(jnp.count_nonzero if ord == 0 else jnp.max if ord > 0 else jnp.min)(sizes, dim, keepdim)
    total = _reduction(jnp.sum)(_power(sizes, ord), dim, keepdim)
    return jnp.where(total == 0, 0, _power(jnp.where(total == 0, 1, total), 1 / ord))  # Its gradient at 0 is 0.


def _variance(x: Array, dim: Any = None, unbiased: Any = None, keepdim: bool = False, correction: Any = None) -> Array:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    return jnp.var(
        wide(x), _axes(dim, x), ddof=next(n for n in (correction, unbiased, 1) if n is not None), keepdims=keepdim
    )


def _sort(x: Array, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Array, Array]:
    places = jnp.argsort(x, dim, stable=True, descending=descending)
    return jnp.take_along_axis(x, places, dim), places


def _top(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Array, Array]:
    places = jnp.moveaxis(jax.lax.top_k(jnp.moveaxis(x if largest else -x, dim, -1), k)[1], -1, dim)
    return jnp.take_along_axis(x, places, dim), places


def _bounds(x: Array, dim: int, start: int | None, end: int | None, step: int) -> range:
    return range(x.shape[dim])[start:end:step]


def _slice(x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Array:
    own = _bounds(x, dim, start, end, step)
    return (
        x
        if len(own) == x.shape[dim]
        else jax.lax.slice_in_dim(x, own.start, max(own.stop, own.start), step, dim % x.ndim)
    )


def _with_slice(x: Array, part: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    own, dim = _bounds(x, dim, start, end, step), dim % x.ndim
    if len(own) == x.shape[dim]:
        return part
    if step == 1:
        return jax.lax.dynamic_update_slice_in_dim(x, part.astype(x.dtype), own.start, dim)
    return x.at[(slice(None),) * dim + (slice(own.start, own.stop, step),)].set(part.astype(x.dtype))


def _join(arrays: Sequence[Any], dim: int = 0) -> Any:
    if dim == 1 and all(isinstance(x, ChannelsLast) for x in arrays):
        return ChannelsLast(jnp.concatenate(list(map(channels_last, arrays)), -1))
    plain = [getattr(x, "plain", x) for x in arrays]
    return jnp.concatenate([x for x in plain if x.shape != (0,)] or plain, dim)


def _expand(x: Array, sizes: Sequence[int]) -> Array:
    own = (1,) * (len(sizes) - x.ndim) + x.shape
    return jnp.broadcast_to(x, [old if new == -1 else new for old, new in zip(own, sizes, strict=True)])


def _restrided(x: Array, size: Sequence[int], *_: Any) -> Array:
    """PyTorch does this to the result of a global pool, to note that its channels come last."""
    if tuple(size) != x.shape or x.ndim < 4 or math.prod(size[2:]) > 1:
        raise Untranslatable("reads memory by strides. Use unfold, or slices")
    return x


def _pad(x: Array, pad: Sequence[int], value: Any = 0) -> Array:
    edges = [(before, after, 0) for before, after in zip(pad[-2::-2], pad[::-2], strict=True)]
    return jax.lax.pad(x, jnp.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(edges)) + edges)


def _unfold(x: Array, dim: int, size: int, step: int) -> Array:
    places = jnp.arange(0, x.shape[dim] - size + 1, step)[:, None] + jnp.arange(size)
    return jnp.moveaxis(jnp.take(x, places, dim, mode="clip"), dim % x.ndim + 1, -1)


def _fourier(fn: Callable[..., Array], x: Array, dim: Sequence[int], normalization: int, **sizes: Any) -> Array:
    """ATen's 0, 1 and 2 divide by nothing, by the root of the size, and by the size, in either direction."""
    norms = ("backward", "ortho", "forward")[:: -1 if fn in (jnp.fft.ifftn, jnp.fft.irfftn) else 1]
    return fn(wide(x), axes=dim, norm=norms[normalization], **sizes)


def _is_mask(indices: Sequence[Any]) -> bool:
    is_mask = [index is not None and index.dtype == bool for index in indices]
    if any(is_mask) and len(indices) > 1:
        raise Untranslatable("indexes with a mask among other indices. Use torch.where, or masked_fill")
    return any(is_mask)


def _places(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _index(x: Array, indices: Sequence[Any]) -> Any:
    return Selected(x, indices[0]) if _is_mask(indices) else x[_places(indices)]


def _put(x: Array, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Array:
    if not _is_mask(indices) and not isinstance(values, Selected):
        return (x.at[_places(indices)].add if accumulate else x.at[_places(indices)].set)(values.astype(x.dtype))
    if isinstance(values, Selected) and values.mask is indices[0]:
        values = values.array
    elif isinstance(values, Selected) or values.ndim > x.ndim - indices[0].ndim:
        raise Untranslatable("assigns values whose number depends on the data. Use torch.where")
    return Selected(jnp.broadcast_to(x + values if accumulate else values, x.shape), indices[0]).or_else(x)


def _cut_like(x: Array, index: Array, but: int | None = None) -> Array:
    return jax.lax.slice(x, [0] * x.ndim, [x.shape[at] if at == but else n for at, n in enumerate(index.shape)])


def _scatter(
    x: Array, dim: int, index: Array, source: Any, reduce: str | None = None, include_self: bool = True
) -> Array:
    """Goes row by row along each other axis, so that a trace shows that the rows stay apart."""
    ways = {
        None: "set",
        "add": "add",
        "sum": "add",
        "multiply": "multiply",
        "prod": "multiply",
        "amax": "max",
        "amin": "min",
    }
    if reduce not in ways or not include_self or _cut_like(x, index, dim % x.ndim).shape != x.shape:
        raise Untranslatable("scatters in a way that jaxpar doesn't have. Use scatter_add, with an index of full size")
    source = _cut_like(source, index) if jnp.ndim(source) else jnp.full(index.shape, source)

    def put(row: Array, places: Array, values: Array) -> Array:
        return getattr(row.at[places], ways[reduce])(values.astype(x.dtype))

    for _ in range(x.ndim - 1):
        put = jax.vmap(put)
    return jnp.moveaxis(put(*(jnp.moveaxis(each, dim, -1) for each in (x, index, source))), -1, dim)


def _binary_cross_entropy(x: Array, target: Array, weight: Any = None, reduction: int = 1) -> Array:
    def log(x: Array) -> Array:  # PyTorch stops it at -100.
        return jnp.where(x > 0, jnp.maximum(jnp.log(jnp.where(x > 0, x, 1)), -100), -100)

    return _reduced(-target * log(wide(x)) - (1 - target) * log(1 - wide(x)), weight, reduction)


def _with_logits(x: Array, target: Array, weight: Any = None, pos_weight: Any = None, reduction: int = 1) -> Array:
    positive = target if pos_weight is None else target * pos_weight
    return _reduced(
        -positive * jax.nn.log_sigmoid(wide(x)) - (1 - target) * jax.nn.log_sigmoid(-wide(x)), weight, reduction
    )


def _reduced(losses: Array, weight: Any, reduction: int) -> Array:
    losses = losses if weight is None else losses * weight
    return losses.mean() if reduction == 1 else losses.sum() if reduction else losses


OPERATIONS: dict[str, Callable[..., Any]] = {
    "sym_size": lambda x, dim: x.shape[dim],
    "while_loop": while_loop,
    "sym_numel": lambda x: x.size,
    "arange": jnp.arange,
    "full": lambda size, value: jnp.full(size, value),
    "full_like": lambda x, value: jnp.full(x.shape, value),
    "scalar_tensor": jnp.asarray,
    **dict.fromkeys(("empty", "empty_strided", "empty_permuted"), lambda size, *_: jnp.zeros(size)),
    **dict.fromkeys(
        ("view", "_unsafe_view"),
        lambda x, size: x.reshape(size) if isinstance(size, list) else jax.lax.bitcast_convert_type(x, str(size)[6:]),
    ),
    "permute": lambda x, dims: x.transpose(dims),
    "as_strided": _restrided,
    "expand": _expand,
    "unfold": _unfold,
    "view_as_complex": lambda x: x[..., 0] + 1j * x[..., 1],
    "view_as_real": lambda x: jnp.stack([x.real, x.imag], -1),
    "_fft_r2c": lambda x, dim, norm, onesided: _fourier(jnp.fft.rfftn if onesided else jnp.fft.fftn, x, dim, norm),
    "_fft_c2c": lambda x, dim, norm, forward: _fourier(jnp.fft.fftn if forward else jnp.fft.ifftn, x, dim, norm),
    "_fft_c2r": lambda x, dim, norm, last: _fourier(
        jnp.fft.irfftn, x, dim, norm, s=[*(x.shape[axis] for axis in dim[:-1]), last]
    ),
    "repeat": jnp.tile,
    "unsqueeze": jnp.expand_dims,
    "flip": lambda x, dims: jnp.flip(x, tuple(dims)),
    "roll": lambda x, shifts, dims=(): jnp.roll(x, tuple(shifts), tuple(dims) or None),
    "diagonal": lambda x, offset=0, dim1=0, dim2=1: jnp.diagonal(x, offset, dim1, dim2),
    "cat": _join,
    "split_with_sizes": lambda x, sizes, dim=0: jax.lax.split(x, sizes, dim % x.ndim),
    "constant_pad_nd": _pad,
    "slice": _slice,
    "select": lambda x, dim, index: jax.lax.index_in_dim(x, index, dim % x.ndim, keepdims=False),
    "slice_scatter": _with_slice,
    "select_scatter": lambda x, part, dim, index: _with_slice(
        x, jnp.expand_dims(part, dim), dim, index, index + 1 or None
    ),
    "index": _index,
    "index_put": _put,
    "index_select": lambda x, dim, index: jnp.take(x, jnp.atleast_1d(index), dim),
    "gather": lambda x, dim, index, sparse_grad=False: jnp.take_along_axis(
        _cut_like(x, index, dim % x.ndim), index, dim
    ),
    "scatter": _scatter,
    "scatter_reduce": _scatter,
    "scatter_add": lambda x, dim, index, source: _scatter(x, dim, index, source, "add"),
    "sum": _total(is_mean=False),
    "mean": _total(is_mean=True),
    **{name: _reduction(getattr(jnp, name)) for name in ("amax", "amin", "argmax", "argmin", "any", "all", "prod")},
    "logsumexp": _reduction(jax.nn.logsumexp),
    "max": _extreme(jnp.max, jnp.argmax, jnp.maximum),
    "min": _extreme(jnp.min, jnp.argmin, jnp.minimum),
    "var": _variance,
    "linalg_vector_norm": _norm,
    "_cdist_forward": lambda x, y, p, _: _norm(x[..., :, None, :] - y[..., None, :, :], p, -1),
    "histc": lambda x, bins, min, max: jnp.histogram(x, bins, (min, max))[0],
    "cumsum": jnp.cumsum,
    "cumprod": jnp.cumprod,
    "sort": _sort,
    "topk": _top,
    "_softmax": lambda x, dim, _: jax.nn.softmax(wide(x), dim),
    "_log_softmax": lambda x, dim, _: jax.nn.log_softmax(wide(x), dim),
    "binary_cross_entropy": _binary_cross_entropy,
    "binary_cross_entropy_with_logits": _with_logits,
}
TAKE_SELECTIONS = {"index_put", "sum", "mean"}
