"""PointNet++ for part segmentation (Qi, Yi, Su and Guibas, 2017), with single- or multi-scale grouping."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from experiments.partseg import geometry
from experiments.partseg.layers import Mlp, Segmentation, dense, widen

take = jax.vmap(geometry.take)
interpolate = jax.vmap(geometry.interpolate)


class Scale(NamedTuple):
    radius: float
    size: int
    widths: tuple[int, ...]


class Sizes(NamedTuple):
    fine: tuple[Scale, ...]
    coarse: tuple[Scale, ...]
    last_propagation: tuple[int, ...]
    offsets_first: bool
    """Whether a group's channels are (offsets, features) or the reverse; the published networks differ."""


SSG = Sizes(
    fine=(Scale(0.2, 32, (64, 64, 128)),),
    coarse=(Scale(0.4, 64, (128, 128, 256)),),
    last_propagation=(128, 128, 128),
    offsets_first=True,
)
MSG = Sizes(
    fine=(Scale(0.1, 32, (32, 32, 64)), Scale(0.2, 64, (64, 64, 128)), Scale(0.4, 128, (64, 96, 128))),
    coarse=(Scale(0.4, 64, (128, 128, 256)), Scale(0.8, 128, (128, 196, 256))),
    last_propagation=(128, 128),
    offsets_first=False,
)


class SetAbstraction(nnx.Module):
    """Samples centres and describes the balls around each. There are never more centres or members than points."""

    def __init__(
        self, channels: int, centres: int, scales: Sequence[Scale], offsets_first: bool, rngs: nnx.Rngs
    ) -> None:
        self.branches = nnx.List([Mlp(channels + 3, scale.widths, rngs, xavier=True) for scale in scales])
        self.balls = tuple((scale.radius, scale.size) for scale in scales)
        self.centres = centres
        self.offsets_first = offsets_first
        self.outputs = sum(scale.widths[-1] for scale in scales)

    def __call__(self, xyz: jax.Array, features: jax.Array, first: jax.Array) -> tuple[jax.Array, jax.Array]:
        points = xyz.shape[1]
        chosen = jax.vmap(geometry.farthest_points, (0, None, 0))(xyz, min(self.centres, points), first)
        centres = take(xyz, chosen)
        pooled = []
        for (radius, size), mlp in zip(self.balls, self.branches, strict=True):
            members = jax.vmap(geometry.ball_query, (0, 0, None, None))(xyz, centres, radius, min(size, points))
            offsets = take(xyz, members) - centres[:, :, None]
            pooled.append(mlp.pool(self._project(mlp, offsets, features, members)))
        return centres, jnp.concatenate(pooled, -1)

    def _project(self, mlp: Mlp, offsets: jax.Array, features: jax.Array, members: jax.Array) -> jax.Array:
        channels = features.shape[-1]
        if channels < mlp.dense[0].out_features:
            pair = [offsets, take(features, members)]
            return mlp.project(jnp.concatenate(pair if self.offsets_first else pair[::-1], -1))
        # A point is in dozens of groups, so wide features are projected before they are gathered.
        offsets_at, features_at = (0, 3) if self.offsets_first else (channels, 0)
        return take(mlp.project(features, start=features_at), members) + mlp.project(offsets, start=offsets_at)


class PointNet2(nnx.Module):
    def __init__(self, sizes: Sizes, channels: int, categories: int, parts: int, rngs: nnx.Rngs) -> None:
        self.sa1 = SetAbstraction(channels, 512, sizes.fine, sizes.offsets_first, rngs)
        self.sa2 = SetAbstraction(self.sa1.outputs, 128, sizes.coarse, sizes.offsets_first, rngs)
        self.sa3 = Mlp(3 + self.sa2.outputs, [256, 512, 1024], rngs, xavier=True)
        self.fp3 = Mlp(self.sa2.outputs + 1024, [256, 256], rngs)
        self.fp2 = Mlp(self.sa1.outputs + 256, [256, 128], rngs)
        self.fp1 = Mlp(categories + 3 + channels + 128, sizes.last_propagation, rngs)
        self.head = Mlp(128, [128], rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.classifier = dense(128, parts, rngs)
        self.categories = categories

    def __call__(self, points: jax.Array, category: jax.Array, keys: jax.Array) -> Segmentation:
        """Takes `[batch, points, 3 or 6]`, `[batch]`, and a key per shape that picks where the samplings start."""
        points = widen(points, self.classifier.dtype)
        xyz = points[..., :3]
        first = self.sampling_starts(keys, xyz.shape[1])
        xyz1, features1 = self.sa1(xyz, points, first[:, 0])
        xyz2, features2 = self.sa2(xyz1, features1, first[:, 1])
        summary = self.sa3.pool(self.sa3.project(xyz2, features2))[:, None]

        features2 = self.fp3(features2, summary)
        features1 = self.fp2(features1, interpolate(xyz1, xyz2, features2))
        one_hot = jax.nn.one_hot(category[:, None], self.categories, dtype=points.dtype)
        features = self.fp1(one_hot, xyz, points, interpolate(xyz, xyz1, features1))
        logits = self.classifier(self.dropout(self.head(features)))
        return Segmentation(nnx.log_softmax(widen(logits)))

    def sampling_starts(self, keys: jax.Array, points: int) -> jax.Array:
        """The first point of each shape's two samplings, `[batch, 2]`."""
        limits = jnp.array([points, min(self.sa1.centres, points)], jnp.int32)
        return jax.vmap(lambda key: jax.random.randint(key, (2,), 0, limits, jnp.int32))(keys)
