"""What `Gpt2` and `Decoder` have in common, and so all that `jaxpar.lm` needs of a model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxpar._errors import InputError
from jaxpar.models._attention import Look, capped, causal_attention
from jaxpar.models._blocks import Table, places_of
from jaxpar.models._config import Origin

Attend = Callable[[int, jax.Array, jax.Array, jax.Array], jax.Array]  # From a layer's number, queries, keys and values.


class Prefix(NamedTuple):
    """Keys and values that every token of a row sees.

    Attributes:
        keys: For each layer, `[rows, heads, length, width / heads]`.
        values: The values that belong to them, in the same shapes.
        mask: `[rows, length]`, False on padding.
    """

    keys: list[jax.Array]
    values: list[jax.Array]
    mask: jax.Array


class Outline(NamedTuple):
    """What generation and the loss must know of a language model.

    Attributes:
        looks: How each layer attends.
        limit: The most tokens that it can read, or None if it has no limit.
        end_tokens: The ids that end a text, by its config.json.
        logit_cap: If given, a logit becomes `logit_cap * tanh(logit / logit_cap)`.
    """

    looks: Sequence[Look]
    limit: int | None
    end_tokens: tuple[int, ...]
    logit_cap: float | None = None


class LanguageModel(nnx.Module):
    """A model that predicts each token from those before it. A subclass gives `outline`, `output` and `through`."""

    origin: Origin

    @property
    def outline(self) -> Outline:
        raise NotImplementedError

    @property
    def output(self) -> Table:
        """The table whose rows score the next token."""
        raise NotImplementedError

    def through(self, tokens: jax.Array, positions: jax.Array, attend: Attend) -> jax.Array:
        """`[rows, length]` to the last layer's normalised `[rows, length, width]`, with the caller's attention."""
        raise NotImplementedError

    def features(
        self, tokens: jax.Array, segments: jax.Array | None = None, positions: jax.Array | None = None
    ) -> jax.Array:
        """Like `through`, with causal attention inside each segment. By default, positions count from 0 in each."""
        if jnp.ndim(tokens) != 2 or not jnp.issubdtype(jnp.result_type(tokens), jnp.integer):
            raise InputError(f"tokens must be integers of shape [rows, length], not {jax.typeof(tokens).str_short()}.")
        if positions is None:
            positions = places_of(tokens, self.outline.limit)
            if segments is not None:
                positions -= jax.lax.cummax(jnp.where(segments != jnp.roll(segments, 1, 1), positions, 0), 1)
        looks = self.outline.looks
        return self.through(tokens, positions, lambda layer, *x: causal_attention(*x, segments, looks[layer]))  # type: ignore[call-arg]

    def logits(self, tokens: jax.Array, positions: jax.Array, attend: Attend) -> jax.Array:
        """`[rows, length]` to `[rows, length, vocabulary]` in at least float32, with the caller's attention."""
        return self._scored(self.through(tokens, positions, attend))

    def _scored(self, features: jax.Array) -> jax.Array:
        logits = self.output.attend(features)
        return capped(logits.astype(jnp.promote_types(logits.dtype, jnp.float32)), self.outline.logit_cap)

    def read(self, tokens: jax.Array, lengths: jax.Array) -> Prefix:
        """The first `lengths` tokens of each row as a prefix."""
        prefix = Prefix([], [], jnp.arange(tokens.shape[1]) < lengths[:, None])

        def attend(layer: int, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
            prefix.keys.append(keys)
            prefix.values.append(values)
            return causal_attention(queries, keys, values, None, self.outline.looks[layer])

        self.through(tokens, places_of(tokens, self.outline.limit), attend)
        return prefix


def require_language_model(model: object, function: str) -> None:
    if not isinstance(model, LanguageModel):
        raise InputError(
            f"{function} takes a Decoder or a Gpt2, as jaxpar.models.load gives, not a {type(model).__name__}. If that "
            "holds one, pass it."
        )
