"""TSM (Lin, Gan and Han, 2019): an image ResNet whose blocks also see a little of the frames before and after."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from experiments.shared.layers import normalise
from jaxpar.models import ResNet


def temporal_shift(x: jax.Array, frames: int) -> jax.Array:
    """An eighth of the channels come from the frame before, and an eighth from the frame after; outside a clip, zeros.

    Args:
        x: `[clips * frames, height, width, channels]`, clip by clip.
    """
    channels = x.shape[-1]
    clips = x.reshape(-1, frames, *x.shape[1:])
    before, after, same = jnp.split(clips, (channels // 8, channels // 4), -1)
    before = jnp.concatenate([jnp.zeros_like(before[:, :1]), before[:, :-1]], 1)
    after = jnp.concatenate([after[:, 1:], jnp.zeros_like(after[:, :1])], 1)
    return jnp.concatenate([before, after, same], -1).reshape(x.shape)


class Tsm(nnx.Module):
    """Maps uint8 clips, `[clips, frames, height, width, 3]`, to logits."""

    def __init__(
        self, backbone: ResNet, classes: int, *, shift: bool, shift_every: int, dropout: float, rngs: nnx.Rngs
    ) -> None:
        self.backbone, self.shift, self.shift_every = backbone, shift, shift_every
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        within_inverse_root = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        self.head = nnx.Linear(backbone.channels[-1], classes, kernel_init=within_inverse_root, rngs=rngs)

    def __call__(self, clips: jax.Array) -> jax.Array:
        count, frames = clips.shape[:2]
        # Folded clip by clip, so a clip's frames stay on one device and the shift needs no communication.
        images = normalise(clips).reshape(count * frames, *clips.shape[2:])
        mix = partial(temporal_shift, frames=frames) if self.shift else None
        features = self.backbone.pooled(images, mix, self.shift_every)
        return self.head(self.dropout(features).reshape(count, frames, -1).mean(1))
