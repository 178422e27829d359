"""A ResNet with a BNNeck: the metric losses see the pooled features, and the classifier sees them normalised."""

import jax
import jax.numpy as jnp
from flax import nnx

from experiments.shared.layers import at_least_float32, normal, normalise
from jaxpar.models import ResNet


class StrongBaseline(nnx.Module):
    def __init__(self, backbone: ResNet, identities: int, rngs: nnx.Rngs) -> None:
        width = backbone.channels[-1]
        self.backbone = backbone
        self.neck = nnx.BatchNorm(width, momentum=0.9, use_bias=False, rngs=rngs)
        self.head = nnx.Linear(width, identities, use_bias=False, kernel_init=normal(0.001), rngs=rngs)
        self.centers = nnx.Param(normal(1.0)(rngs.params(), (identities, width)))

    def __call__(self, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The features before the neck, and the identity logits, of uint8 images."""
        features = self.backbone.pooled(normalise(images))
        return features, at_least_float32(self.head(self.neck(features)))

    def embed(self, images: jax.Array) -> jax.Array:
        """What retrieval compares: the features after the neck, at unit length."""
        features = at_least_float32(self.neck(self.backbone.pooled(normalise(images))))
        return features / jnp.maximum(jnp.linalg.norm(features, axis=-1, keepdims=True), 1e-12)
