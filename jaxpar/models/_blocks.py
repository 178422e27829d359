"""The layers that encoders and decoders share.

A block runs in two halves, `project` and `finish`, and keys and values can pass through the caller in between. That is
where a language model joins them to its cache, or puts further slots in front of them.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpar._errors import InputError
from jaxpar._host import is_tuned
from jaxpar.backend import capacity_of, planned_for, unless_mapped
from jaxpar.models import _absent_kernel
from jaxpar.nn import Dropout

# Under the names that Hugging Face's configs use. Plain "gelu" is the exact form, whereas JAX defaults to tanh.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_new": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}

_INIT = nnx.initializers.truncated_normal(0.02)


@dataclass(frozen=True)
class BlockConfig:
    """The sizes of a block. The defaults are BERT's; GPT-2 has `norm_first`, "gelu_new" and an epsilon of 1e-5."""

    width: int
    heads: int
    feed_forward: int
    norm_first: bool = False
    activation: str = "gelu"
    epsilon: float = 1e-12
    dropout: float = 0.1
    attention_dropout: float = 0.1
    drop_attention_output: bool = True  # DistilBERT doesn't.

    def __post_init__(self) -> None:
        if self.heads < 1 or self.width % self.heads:
            raise InputError(f"A width of {self.width} can't be shared equally among {self.heads} heads.")
        if self.activation not in ACTIVATIONS:
            raise InputError(f"The activation {self.activation!r} is not one of {', '.join(ACTIVATIONS)}.")


def check_room(block: BlockConfig, layers: int, table_rows: int) -> None:
    require_room(4 * block.width * (table_rows + layers * (4 * block.width + 2 * block.feed_forward)))


def require_room(needed: int) -> None:
    """Refuses a model that the default device can't hold, unless it is only traced, as for shards or a plan."""
    if not isinstance(probe := jnp.zeros(1), jax.core.Tracer):
        check_fits(needed, [probe.device])


def check_fits(needed: int, devices: Sequence[Any]) -> None:
    """Refuses weights that take `needed` bytes on each of a host's devices, if those have less."""
    if needed > (memory := capacity_of(devices)):
        raise InputError(
            f"The model's weights take {needed / 1e9:,.0f} GB on a device that has {memory / 1e9:,.0f} GB. Choose a "
            'smaller one, or build it into shards on enough devices, with Trainer(lambda: ..., strategy="fsdp").'
        )


def dense(inputs: int, outputs: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(inputs, outputs, kernel_init=_INIT, rngs=rngs)


class Projection(nnx.Linear):
    """A linear layer whose kernel is `[outputs, inputs]`, as in PyTorch's files, so that loading moves nothing."""

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs, **options: Any) -> None:
        def start(key: jax.Array, shape: Any, dtype: Any) -> jax.Array:
            return _INIT(key, shape[::-1], dtype)

        super().__init__(inputs, outputs, kernel_init=start, rngs=rngs, **options)

    def __call__(self, x: jax.Array, out_sharding: None = None) -> jax.Array:
        dtype = self.dtype or jnp.result_type(x, self.kernel.dtype)
        y = times_rows(jnp.asarray(x, dtype), jnp.asarray(self.kernel[...], dtype))
        return y if self.bias is None else y + jnp.asarray(self.bias[...], dtype)


def times_rows(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """`x @ matrix.T`. For the single token of each row that generation takes, a CPU gets the matrix on the left."""
    return _for_one_token(x, matrix) if x.ndim == 3 and x.shape[1] == 1 and is_tuned() else _product(x, matrix)


def _product(x: jax.Array, matrix: jax.Array) -> jax.Array:
    return jax.lax.dot_general(x, matrix, (((x.ndim - 1,), (1,)), ((), ())))


@jax.jit
def _for_one_token(x: jax.Array, matrix: jax.Array) -> jax.Array:
    def turned(x: jax.Array, matrix: jax.Array) -> jax.Array:  # Its library copies the right side for each product.
        return jax.lax.optimization_barrier(matrix @ jax.lax.optimization_barrier(x[:, 0].T)).T[:, None]

    return jax.lax.platform_dependent(x, matrix, cpu=turned, default=_product)


def summed_outer(thin: jax.Array, wide: jax.Array, shared: int = 0, **options: Any) -> jax.Array:
    """`[*shared axes, ..., a]` and `[*shared axes, ..., b]` to `[*shared axes, a, b]`, added over the other axes.

    Only `thin` is transposed. Left to choose, a CPU's compiler transposes `wide`, and then takes a slow kernel.
    """
    thin, wide = (jax.lax.collapse(x, shared, x.ndim - 1) for x in (thin, wide))
    return jax.lax.optimization_barrier(jnp.matmul(jax.lax.optimization_barrier(thin.mT), wide, **options))


def layer_norm(config: BlockConfig, rngs: nnx.Rngs) -> nnx.LayerNorm:
    # Pretrained models have a few huge features, which E[x²] - E[x]² would round badly.
    return nnx.LayerNorm(config.width, epsilon=config.epsilon, use_fast_variance=False, rngs=rngs)


def dropout(rate: float) -> nnx.Dropout:
    """Dropout that is off until a `Trainer` trains the model, and then draws from the trainer's keys."""
    return Dropout(rate, deterministic=True)


def places_of(tokens: jax.Array, positions: int | None) -> jax.Array:
    """Numbers the tokens of a row, and refuses a row that is longer than the table of positions."""
    if positions is not None and tokens.shape[-1] > positions:
        raise InputError(f"The rows have {tokens.shape[-1]} tokens, but the model reads at most {positions}. Cut them.")
    return jnp.arange(tokens.shape[-1])


class UnknownId(InputError):
    """A `Table` was asked for a row that it doesn't have. It can tell only of ids that aren't traced."""


class Table(nnx.Module):
    """An embedding table. Unlike `nnx.Embed`, it follows the trainer's `precision`, casting only the rows it reads."""

    def __init__(self, rows: int, width: int, rngs: nnx.Rngs, stored_type: Any = jnp.float32) -> None:
        self.embedding = nnx.Param(_INIT(rngs.params(), (rows, width), stored_type))
        self.dtype = None

    def __call__(self, ids: jax.Array) -> jax.Array:
        rows = self.embedding.shape[0]
        if not isinstance(ids, jax.core.Tracer) and (largest := np.asarray(ids).max(initial=0)) >= rows:
            raise UnknownId(
                f"The id {largest} is beyond the model's vocabulary or table, whose ids end at {rows - 1}. Use the "
                "tokenizer that belongs to the model, and add no tokens to it."
            )
        return jnp.asarray(jnp.take(self.embedding[...], ids, axis=0), self.dtype)

    def attend(self, x: jax.Array) -> jax.Array:
        """`[..., width]` to a score for each row of the table: the output layer of a model with tied weights."""
        dtype = self.dtype or jnp.result_type(x, self.embedding.dtype)
        return times_rows(jnp.asarray(x, dtype), jnp.asarray(self.embedding[...], dtype))


class Block(nnx.Module):
    """Self-attention and a feed-forward network, each with a residual sum and a norm before or after it."""

    def __init__(self, config: BlockConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.query = dense(config.width, config.width, rngs)
        self.key = dense(config.width, config.width, rngs)
        self.value = dense(config.width, config.width, rngs)
        self.output = dense(config.width, config.width, rngs)
        self.attention_norm = layer_norm(config, rngs)
        self.expand = dense(config.width, config.feed_forward, rngs)
        self.contract = dense(config.feed_forward, config.width, rngs)
        self.feed_forward_norm = layer_norm(config, rngs)
        self.dropout = dropout(config.dropout)
        self.attention_dropout = dropout(config.attention_dropout)

    def __call__(
        self, x: jax.Array, mask: jax.Array | None, *, causal: bool = False, attend: Callable[..., Any] | None = None
    ) -> jax.Array:
        """Self-attention over `[batch, length, width]`: the caller's, or else `attend` with `mask` and `causal`."""
        attend = attend or functools.partial(self.attend, mask=mask, causal=causal)
        return self.finish(x, attend(*self.project(x)))

    def project(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """`[..., length, width]` to queries, keys and values, each `[..., heads, length, width / heads]`."""
        if self.config.norm_first:
            x = self.attention_norm(x)
        return self.split_heads(self.query(x)), self.split_heads(self.key(x)), self.split_heads(self.value(x))

    def split_heads(self, x: jax.Array) -> jax.Array:
        """`[..., length, width]` to `[..., heads, length, width / heads]`."""
        return x.reshape(*x.shape[:-1], self.config.heads, -1).swapaxes(-2, -3)

    def attend(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array | None, *, causal: bool = False
    ) -> jax.Array:
        """Mixes `values` for each query. There may be any number of keys.

        Args:
            mask: Booleans that broadcast to `[..., heads, queries, keys]`, True where a query may look. A query that
                may look nowhere gets a finite, meaningless result.
            causal: Also keeps query i from the keys after the i-th. A fused kernel then skips them, unlike with a mask.

        Returns:
            `[..., heads, queries, width / heads]`.
        """
        # The kernel's own dropout would draw other masks on other topologies.
        drops = self.attention_dropout.rate > 0 and not self.attention_dropout.deterministic
        if not drops and fits_fused_kernel(queries, keys, values) and has_fused_kernel():
            fused, plain = (functools.partial(way, causal=causal) for way in (fused_attention, plain_attention))
            return jax.lax.platform_dependent(queries, keys, values, mask, cuda=fused, default=plain)
        return plain_attention(queries, keys, values, mask, causal, self.attention_dropout)

    def finish(self, x: jax.Array, attended: jax.Array) -> jax.Array:
        """The rest of the block, from its input `x` at the queries' positions and what `attend` gave for them."""
        attended = self.output(attended.swapaxes(-2, -3).reshape(x.shape))
        x = x + (self.dropout(attended) if self.config.drop_attention_output else attended)
        if self.config.norm_first:
            return x + self._feed_forward(self.feed_forward_norm(x))
        x = self.attention_norm(x)
        return self.feed_forward_norm(x + self._feed_forward(x))

    def _feed_forward(self, x: jax.Array) -> jax.Array:
        return self.dropout(self.contract(ACTIVATIONS[self.config.activation](self.expand(x))))


def plain_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: jax.Array | None,
    causal: bool,
    drop: Callable[[jax.Array], jax.Array] = lambda weights: weights,
    bias: jax.Array | None = None,
) -> jax.Array:
    if causal:
        earlier = jnp.tri(queries.shape[-2], keys.shape[-2], dtype=bool)
        mask = earlier if mask is None else mask & earlier
    scores = jnp.einsum("...qd,...kd->...qk", queries * queries.shape[-1] ** -0.5, keys)
    scores = scores.astype(jnp.promote_types(scores.dtype, jnp.float32))
    if bias is not None:
        scores += bias
    if mask is not None:
        scores = jnp.where(mask, scores, jnp.finfo(scores.dtype).min)
    weights = jax.nn.softmax(scores).astype(values.dtype)
    return jnp.einsum("...qk,...kd->...qd", drop(weights), values)


def has_fused_kernel() -> bool:
    """cuDNN's flash attention, which never stores the scores, needs an NVIDIA GPU from the A100 on."""
    if (planned := planned_for.get()) is not None:
        return planned == "gpu" and is_tuned()
    device = jax.local_devices()[0]
    is_nvidia = device.platform == "gpu" and "cuda" in device.client.platform_version
    return is_nvidia and float(device.compute_capability) >= 8 and is_tuned()


def fits_fused_kernel(queries: jax.Array, keys: jax.Array, values: jax.Array) -> bool:
    *leading, length, width = queries.shape
    return (
        queries.dtype == keys.dtype == values.dtype
        and queries.dtype in (jnp.bfloat16, jnp.float16)
        and len(leading) == 2
        and keys.shape == values.shape == (leading[0], *keys.shape[1:3], width)
        and leading[1] % keys.shape[1] == 0
        and width in range(8, 129, 8)
        and length % 2 == keys.shape[-2] % 2 == 0
    )


def fused_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, mask: jax.Array | None, causal: bool
) -> jax.Array:
    ways = (functools.partial(way, causal=causal) for way in (cudnn_attention, plain_attention))
    return unless_mapped(*ways)(queries, keys, values, mask)


def cudnn_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: jax.Array | None,
    causal: bool,
    scale: float | None = None,
) -> jax.Array:
    if mask is not None:  # The kernel broadcasts over rows and heads only.
        mask = jnp.broadcast_to(mask, jnp.broadcast_shapes(mask.shape, (1, 1, queries.shape[-2], keys.shape[-2])))
    queries, keys, values = (x.swapaxes(1, 2) for x in (queries, keys, values))
    if planned_for.get():
        bias = None if mask is None else mask.astype(queries.dtype)
        return _absent_kernel.attention(queries, keys, values, bias).swapaxes(1, 2)
    attended = jax.nn.dot_product_attention(
        queries, keys, values, mask=mask, scale=scale, is_causal=causal, implementation="cudnn"
    )
    return attended.swapaxes(1, 2)
