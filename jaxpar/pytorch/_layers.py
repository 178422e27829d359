"""PyTorch's operations that depend on the step: on its precision, on its rows, or on their random keys.

Each takes a `Site` before ATen's parameters. Of several results, one that only a backward pass would read is None.
"""

import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpar.models import fits_fused_kernel, fused_attention, has_fused_kernel, plain_attention
from jaxpar.nn import Dropout, NormWeights, normalise
from jaxpar.parallel import current_rows
from jaxpar.pytorch._functions import with_backward
from jaxpar.pytorch._operations import wide
from jaxpar.pytorch._values import ChannelsLast, Untranslatable, channels_last
from jaxpar.pytorch._windows import WINDOWS, convolution

Array = jax.Array


class Site(NamedTuple):
    """`dtype`, `convolution`, `stream` and `wrap` are those of a `Run`.

    `free` tells which axes of the result hold the rows, and `given` which axes of the first argument do.
    """

    dtype: Any
    convolution: Callable[..., Any]
    stream: Any
    wrap: Any
    drops: bool
    free: Sequence[bool]
    given: Sequence[bool]

    def cast(self, *arrays: Any) -> list[Any]:
        """The arrays in the type of products. None stays None."""
        dtype = jnp.result_type(*(x for x in arrays if x is not None))
        dtype = self.dtype if self.dtype and jnp.issubdtype(dtype, jnp.floating) else dtype
        return [None if x is None else x.astype(dtype) for x in arrays]

    def random_stream(self) -> Any:
        if self.stream is None:
            raise Untranslatable("draws in a loop, where each round would get the same numbers. Draw before the loop")
        return self.stream

    def dropped(self, x: Array, rate: float) -> Array:
        return Dropout(rate)(x, deterministic=False, rngs=self.random_stream()) if rate and self.drops else x

    def drawn(self, draw: Callable[..., Array], shape: Sequence[int]) -> Array:
        """Draws for each row from its own key, or else from one that the whole batch shares."""
        rows, key = current_rows(), self.random_stream()()
        if rows is None or rows.keys is None or True not in self.free:
            return draw(key, shape)
        axis, salt = list(self.free).index(True), jax.random.bits(key, dtype=jnp.uint32)
        if shape[axis] % len(rows.keys):
            return draw(key, shape)
        own = shape[axis] // len(rows.keys), *shape[:axis], *shape[axis + 1 :]
        by_row = jax.vmap(lambda key: draw(jax.random.fold_in(key, salt), own))(rows.keys)
        return jnp.moveaxis(jax.lax.collapse(by_row, 0, 2), 0, axis)


def _squeeze(site: Site, x: Array, dim: Any = None) -> Array:
    """A device may hold a single row, whose axis must stay."""
    axes = range(x.ndim) if dim is None or not x.ndim else [dim] if isinstance(dim, int) else dim
    return x.squeeze(tuple(axis for axis in axes if x.shape[axis] == 1 and not site.given[axis]))


def _by_expert(site: Site, x: Array, weights: Array, offs: Array) -> Array:
    x, weights = site.cast(x, weights)
    return jax.lax.ragged_dot(x, weights, jnp.diff(offs, prepend=0))


def _linear(site: Site, x: Array, weight: Array, bias: Any = None) -> Array:
    x, weight, bias = site.cast(x, weight, bias)
    y = jnp.tensordot(x, weight, (-1, -1))
    return y if bias is None else y + bias


def _add_product(site: Site, bias: Array, x: Array, y: Array, beta: float = 1, alpha: float = 1) -> Array:
    bias, x, y = site.cast(bias, x, y)
    return alpha * (x @ y) + beta * bias if beta else alpha * (x @ y)


def _embedding(
    site: Site, table: Array, ids: Array, padding_idx: int = -1, by_frequency: bool = False, *_: Any
) -> Array:
    if by_frequency:
        raise Untranslatable("scales its gradient by frequency. Leave scale_grad_by_freq out")
    [rows] = site.cast(jnp.take(table, ids, 0))
    return rows if padding_idx < 0 else jnp.where(ids[..., None] == padding_idx, jax.lax.stop_gradient(rows), rows)


def _batch_norm(
    site: Site, x: Any, scale: Any, bias: Any, mean: Any, var: Any, training: bool, momentum: float, eps: float
) -> tuple[Any, ...]:
    is_last = isinstance(x, ChannelsLast)
    settings = {"axis": -1 if is_last else 1, "axis_name": None, "use_fast_variance": True, "is_unbiased": True}
    layer = SimpleNamespace(**settings, dtype=site.dtype, momentum=1 - momentum, epsilon=eps)
    y, new = normalise(layer, x.array if is_last else x, NormWeights(mean, var, scale, bias), None, training=training)
    return ChannelsLast(y) if is_last else y, None, None, new.mean, new.var


def _any_batch_norm(site: Site, x: Any, scale: Any, bias: Any, *rest: Any) -> tuple[Any, ...]:
    """It may have no running statistics."""
    channels = x.array.shape[-1] if isinstance(x, ChannelsLast) else x.shape[1]
    running: list[Any] = [jnp.zeros(channels), jnp.ones(channels)] if len(rest) == 3 else []
    return _batch_norm(site, x, scale, bias, *running, *rest)


def _normed(x: Array, axes: Sequence[int], eps: float) -> Array:
    centred = wide(x) - wide(x).mean(tuple(axes), keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(tuple(axes), keepdims=True) + eps)


def _scaled(site: Site, y: Array, like: Array, scale: Any, bias: Any) -> Array:
    y = y if scale is None else y * scale
    return (y if bias is None else y + bias).astype(site.dtype or like.dtype)


def _layer_norm(site: Site, x: Array, shape: Sequence[int], scale: Any, bias: Any, eps: float) -> tuple[Any, ...]:
    return _scaled(site, _normed(x, range(-len(shape), 0), eps), x, scale, bias), None, None


def _group_norm(site: Site, x: Any, scale: Any, bias: Any, *sizes_groups_and_eps: Any) -> tuple[Any, ...]:
    x, (groups, eps) = channels_last(x), sizes_groups_and_eps[-2:]
    y = _normed(x.reshape(len(x), -1, groups, x.shape[-1] // groups), (1, 3), eps).reshape(x.shape)
    return ChannelsLast(_scaled(site, y, x, scale, bias)), None, None


def _instance_norm(
    site: Site, x: Any, scale: Any, bias: Any, mean: Any, var: Any, own: bool, _: float, eps: float, *__: Any
) -> Any:
    if mean is not None or not own:
        raise Untranslatable("keeps running statistics. Build it with track_running_stats=False")
    return _group_norm(site, x, scale, bias, channels_last(x).shape[-1], eps)[0]


def _attention(
    site: Site,
    queries: Array,
    keys: Array,
    values: Array,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    queries, keys, values = site.cast(queries, keys, values)
    if enable_gqa:
        keys, values = (jnp.repeat(x, queries.shape[-3] // x.shape[-3], -3) for x in (keys, values))
    if scale is not None and not math.isclose(factor := scale * queries.shape[-1] ** 0.5, 1):
        queries *= factor
    is_bias = attn_mask is not None and attn_mask.dtype != bool
    mask, bias = (attn_mask > -jnp.inf, attn_mask) if is_bias else (attn_mask, None)
    if (
        not (dropout_p and site.drops)
        and not is_bias
        and fits_fused_kernel(queries, keys, values)
        and has_fused_kernel()
    ):
        fused, plain = (functools.partial(way, causal=is_causal) for way in (fused_attention, plain_attention))
        y = jax.lax.platform_dependent(queries, keys, values, mask, cuda=fused, default=plain)
    else:
        y = plain_attention(queries, keys, values, mask, is_causal, lambda x: site.dropped(x, dropout_p), bias)
    return y if mask is None else jnp.where(mask.any(-1, keepdims=True), y, 0)  # A query that may look nowhere.


def _lstm_cell(x: Array, own: Array, state: list[Array]) -> list[Array]:
    enter, forget, new, leave = jnp.split(x + own, 4, -1)
    cell = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(new)
    return [jax.nn.sigmoid(leave) * jnp.tanh(cell), cell]


def _gru_cell(x: Array, own: Array, state: list[Array]) -> list[Array]:
    reset, keep, _ = jnp.split(jax.nn.sigmoid(x + own), 3, -1)
    new = jnp.tanh(jnp.split(x, 3, -1)[2] + reset * jnp.split(own, 3, -1)[2])
    return [(1 - keep) * new + keep * state[0]]


def _recurrent(cell: Callable[..., list[Array]], site: Site, x: Array, first: Any, weights: Any, *settings: Any) -> Any:
    """Any number of layers and directions, each as one scan over time."""
    has_biases, layers, dropout, training, both_ways, batch_first = settings
    x, first, ways = (
        x.swapaxes(0, 1) if batch_first else x,
        first if isinstance(first, list) else [first],
        1 + both_ways,
    )
    each, lasts = len(weights) // (layers * ways), []

    def one_way(x: Array, number: int) -> Array:
        of_input, of_state, *rest = weights[number * each : (number + 1) * each]
        biases, projection = (rest[:2], rest[2:]) if has_biases else ([None, None], rest)

        def turn(state: list[Array], x: Array) -> tuple[list[Array], Array]:
            new = cell(wide(x), _linear(site, state[0], of_state, biases[1]), state)
            new[0] = wide(_linear(site, new[0], *projection)) if projection else new[0]
            return new, new[0]

        inputs = _linear(site, x, of_input, biases[0])
        start = [part[number].astype(wide(inputs).dtype) for part in first]
        last, outputs = jax.lax.scan(turn, start, inputs, reverse=number % ways == 1)
        lasts.append(last)
        return outputs

    for layer in range(layers):
        x = site.dropped(x, dropout) if layer and training else x
        x = jnp.concatenate([one_way(x, layer * ways + way) for way in range(ways)], -1)
    return x.swapaxes(0, 1) if batch_first else x, *map(jnp.stack, zip(*lasts, strict=True))


def _integers(site: Site, *bounds_and_size: Any) -> Array:
    low, high = (0, *bounds_and_size)[-3:-1]
    return site.drawn(lambda key, shape: jax.random.randint(key, shape, low, high), bounds_and_size[-1])


_uniform, _normal = jax.random.uniform, jax.random.normal
DRAWS: dict[str, Any] = {
    "rand": lambda site, size: site.drawn(_uniform, size),
    "randn": lambda site, size: site.drawn(_normal, size),
    "rand_like": lambda site, x: site.drawn(_uniform, x.shape),
    "randn_like": lambda site, x: site.drawn(_normal, x.shape),
    "randint": _integers,
    "randperm": lambda site, count: jax.random.permutation(site.random_stream()(), count),
    "bernoulli": lambda site, x, p=None: (site.drawn(_uniform, x.shape) < (x if p is None else p)).astype(x.dtype),
    "uniform": lambda site, x, low=0, high=1: low + (high - low) * site.drawn(_uniform, x.shape),
    "normal_functional": lambda site, x, mean=0, std=1: mean + std * site.drawn(_normal, x.shape),
    "exponential": lambda site, x, lambd=1: site.drawn(jax.random.exponential, x.shape) / lambd,
}
LAYERS: dict[str, Callable[..., Any]] = {
    **DRAWS,
    **WINDOWS,
    "with_backward": with_backward,
    **dict.fromkeys(("matmul", "mm", "bmm"), lambda site, x, y: jnp.matmul(*site.cast(x, y))),
    **dict.fromkeys(("addmm", "baddbmm"), _add_product),
    **dict.fromkeys(("_grouped_mm", "grouped_mm_fallback"), _by_expert),
    "squeeze": _squeeze,
    "linear": _linear,
    "embedding": _embedding,
    "convolution": convolution,
    "native_dropout": lambda site, x, p, train: (x if train is False else site.dropped(x, p), None),
    "_native_batch_norm_legit": _any_batch_norm,
    "_native_batch_norm_legit_functional": _batch_norm,
    "_native_batch_norm_legit_no_training": lambda site, *x: _any_batch_norm(site, *x[:5], False, *x[5:]),
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "scaled_dot_product_attention": _attention,
    "lstm": functools.partial(_recurrent, _lstm_cell),
    "gru": functools.partial(_recurrent, _gru_cell),
    "rnn_tanh": functools.partial(_recurrent, lambda x, own, _: [jnp.tanh(x + own)]),
    "rnn_relu": functools.partial(_recurrent, lambda x, own, _: [jax.nn.relu(x + own)]),
}
# These get their first argument as it is, which may be `ChannelsLast`.
TAKE_CHANNELS_LAST = {"cat", "convolution", *WINDOWS, *(name for name in LAYERS if "_norm" in name)} - {
    "native_layer_norm"
}
