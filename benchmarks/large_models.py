"""The models that are compiled for GPUs and TPUs. They use stock Flax layers, and know nothing of devices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxpar
from jaxpar.backend import Hardware
from jaxpar.models import Decoder, DecoderConfig, ResNet


@dataclass(frozen=True)
class Job:
    """
    Attributes:
        data: One example, as arrays of one row.
        rows: On each device.
    """

    build: Callable[[], nnx.Module]
    optimizer: optax.GradientTransformation
    loss: Callable[[Any, Any], Any]
    data: Any
    rows: int
    strategy: str = "sharded"
    trainable: Any = None

    def plan(self, hardware: str, **options: Any) -> jaxpar.Plan:
        options |= {"batch_size": self.rows * Hardware.parse(hardware).count, "trainable": self.trainable}
        step = self.build, self.optimizer, self.loss, self.data
        return jaxpar.plan(*step, hardware=hardware, precision="bfloat16", **options)


class Stack(nnx.Module):
    """`depth` blocks, which a scan runs in turn."""

    def __init__(self, block: Callable[[nnx.Rngs], nnx.Module], depth: int, rngs: nnx.Rngs, *, remat: bool) -> None:
        self.blocks = nnx.vmap(lambda key: block(nnx.Rngs(key)))(jax.random.split(rngs(), depth))
        self.remat = remat

    def __call__(self, x: jax.Array, *shared: jax.Array) -> jax.Array:
        def run(x: jax.Array, block: Any) -> jax.Array:
            return block(x, *shared)

        scan = nnx.scan(nnx.remat(run) if self.remat else run, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return scan(x, self.blocks)


class MlpBlock(nnx.Module):
    def __init__(self, width: int, hidden: int, rngs: nnx.Rngs) -> None:
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.expand = nnx.Linear(width, hidden, rngs=rngs)
        self.contract = nnx.Linear(hidden, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.contract(nnx.gelu(self.expand(self.norm(x))))


class TransformerBlock(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, *, norm_first: bool, dropout: float) -> None:
        self.norm_first = norm_first
        self.attention = nnx.MultiHeadAttention(
            12, 768, dropout_rate=dropout, broadcast_dropout=False, decode=False, rngs=rngs
        )
        self.expand, self.contract = nnx.Linear(768, 3072, rngs=rngs), nnx.Linear(3072, 768, rngs=rngs)
        self.norms = nnx.List([nnx.LayerNorm(768, rngs=rngs) for _ in range(2)])
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        parts = (lambda x: self.attention(x, mask=mask), lambda x: self.contract(nnx.gelu(self.expand(x))))
        for part, norm in zip(parts, self.norms, strict=True):
            x = x + self.dropout(part(norm(x))) if self.norm_first else norm(x + self.dropout(part(x)))
        return x


def _table(rows: int, rngs: nnx.Rngs) -> nnx.Embed:
    """Unlike other layers, it takes its weights' type as its own unless it is given one."""
    return nnx.Embed(rows, 768, dtype=jnp.bfloat16, rngs=rngs)


class Bert(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.words, self.positions = _table(30522, rngs), _table(512, rngs)
        self.norm, self.dropout = nnx.LayerNorm(768, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        self.stack = Stack(lambda rngs: TransformerBlock(rngs, norm_first=False, dropout=0.1), 12, rngs, remat=False)
        self.pooler, self.head = nnx.Linear(768, 768, rngs=rngs), nnx.Linear(768, 2, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.dropout(self.norm(self.words(tokens) + self.positions(jnp.arange(tokens.shape[1]))))
        return self.head(jnp.tanh(self.pooler(self.stack(x, (tokens > 0)[:, None, None])[:, 0])))


class Gpt2(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.words, self.positions = _table(50304, rngs), _table(1024, rngs)
        self.stack = Stack(lambda rngs: TransformerBlock(rngs, norm_first=True, dropout=0), 12, rngs, remat=True)
        self.norm = nnx.LayerNorm(768, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.words(tokens) + self.positions(jnp.arange(tokens.shape[1]))
        return self.words.attend(self.norm(self.stack(x, jnp.tri(tokens.shape[1], dtype=bool)[None, None])))


class ResNet50(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.backbone, self.head = ResNet("resnet50", rngs=rngs), nnx.Linear(2048, 1000, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.head(self.backbone.pooled(images / 127.5 - 1))


def _cross_entropy(model: Any, batch: Any) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["input"]).astype(jnp.float32), batch["label"])


def _classifying(shape: tuple[int, ...], dtype: type, labels: tuple[int, ...] = ()) -> dict[str, np.ndarray]:
    return {"input": np.ones((1, *shape), dtype), "label": np.zeros((1, *labels), np.int32)}


_ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))

COMPARED = {
    "ResNet-50": Job(
        lambda: ResNet50(nnx.Rngs(0)), optax.sgd(0.1, 0.9), _cross_entropy, _classifying((224, 224, 3), np.uint8), 128
    ),
    "BERT-base": Job(lambda: Bert(nnx.Rngs(0)), _ADAMW, _cross_entropy, _classifying((128,), np.int32), 32),
    "GPT-2": Job(
        lambda: Gpt2(nnx.Rngs(0)), _ADAMW, _cross_entropy, _classifying((1024,), np.int32, (1024,)), 8, "fsdp"
    ),
}

# 6.4 billion weights.
LARGE = Job(
    lambda: Stack(lambda rngs: MlpBlock(4096, 24576, rngs), 32, nnx.Rngs(0), remat=True),
    optax.adam(1e-4),
    lambda model, batch: jnp.square(model(batch["input"]).astype(jnp.float32)).mean((1, 2)),
    {"input": np.ones((1, 4096, 4096), jnp.bfloat16)},
    2,
    "fsdp",
)


def _llama(width: int, feed_forward: int, layers: int, heads: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": feed_forward, "num_hidden_layers": layers}
    shared = {"vocab_size": 128256, "num_key_value_heads": 8, "rope_theta": 500000.0, "dtype": "bfloat16"}
    return {"model_type": "llama", "num_attention_heads": heads, **sizes, **shared, **more}


LLAMA_3_2_1B = _llama(2048, 8192, 16, 32, tie_word_embeddings=True)
LLAMA_3_8B, LLAMA_3_70B = _llama(4096, 14336, 32, 32), _llama(8192, 28672, 80, 64)


def decoder(config: dict[str, Any], length: int, *, lora: bool = False) -> Job:
    """AdamW on one packed row for each device: for all weights, or for adapters of rank 16."""

    def build() -> Decoder:
        model = Decoder(DecoderConfig.read(config), nnx.Rngs(0))
        if lora:
            jaxpar.lm.lora(model, 16)
        return model

    def loss(model: Decoder, batch: Any) -> jaxpar.Mean:
        return jaxpar.Mean(jaxpar.lm.token_losses(model, **batch), batch["positions"] > 0)

    rows = jaxpar.data.pack([np.ones(length // 2, np.int32)] * 2, length)
    return Job(build, optax.adamw(1e-4), loss, rows, 1, trainable=nnx.LoRAParam if lora else None)
