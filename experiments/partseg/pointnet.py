"""PointNet for part segmentation (Qi, Su, Mo and Guibas, 2017)."""

import jax
import jax.numpy as jnp
from flax import nnx

from experiments.partseg.layers import Mlp, Segmentation, dense, safe_sqrt, widen


class TransformNet(nnx.Module):
    """Predicts one `size` by `size` matrix for each shape."""

    def __init__(self, channels: int, size: int, rngs: nnx.Rngs) -> None:
        self.per_point = Mlp(channels, [64, 128, 1024], rngs, xavier=True)
        self.per_shape = Mlp(1024, [512, 256], rngs, xavier=True)
        self.matrix = dense(256, size * size, rngs, xavier=True)
        self.size = size

    def __call__(self, x: jax.Array) -> jax.Array:
        change = self.matrix(self.per_shape(self.per_point.pool(self.per_point.project(x))))
        return change.reshape(-1, self.size, self.size) + jnp.eye(self.size, dtype=change.dtype)


class PointNet(nnx.Module):
    def __init__(self, channels: int, categories: int, parts: int, rngs: nnx.Rngs) -> None:
        self.input_transform = TransformNet(channels, 3, rngs)
        self.mlp1 = Mlp(channels, [64], rngs)
        self.mlp2 = Mlp(64, [128], rngs)
        self.mlp3 = Mlp(128, [128], rngs)
        self.feature_transform = TransformNet(128, 128, rngs)
        self.mlp4 = Mlp(128, [512], rngs)
        self.mlp5 = Mlp(512, [2048], rngs, last_relu=False)
        self.head = Mlp(2048 + categories + 64 + 128 + 128 + 512 + 2048, [256, 256, 128], rngs)
        self.classifier = dense(128, parts, rngs)
        self.categories = categories

    def __call__(self, points: jax.Array, category: jax.Array, keys: jax.Array | None = None) -> Segmentation:
        """Takes `[batch, points, 3 or 6]` and `[batch]`. It draws nothing, so `keys` is unused."""
        points = widen(points, self.classifier.dtype)
        f1 = self.mlp1(jnp.concatenate([points[..., :3] @ self.input_transform(points), points[..., 3:]], -1))
        f2 = self.mlp2(f1)
        f3 = self.mlp3(f2)
        transform = self.feature_transform(f3)
        f4 = self.mlp4(f3 @ transform)
        f5 = self.mlp5(f4)
        one_hot = jax.nn.one_hot(category[:, None], self.categories, dtype=f5.dtype)
        logits = self.classifier(self.head(f5.max(1, keepdims=True), one_hot, f1, f2, f3, f4, f5))
        return Segmentation(nnx.log_softmax(widen(logits)), widen(transform))


def orthogonality_gap(matrices: jax.Array) -> jax.Array:
    """The Frobenius norm of `A Aᵀ - I` for each matrix of `[batch, k, k]`; its gradient is 0 where it is 0."""
    gap = matrices @ matrices.mT - jnp.eye(matrices.shape[-1], dtype=matrices.dtype)
    return safe_sqrt(jnp.square(gap).sum((1, 2)))
