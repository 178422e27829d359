"""The detector. `detect` takes no truth at all; `learn` takes it, and gives the loss terms too."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxpar
from experiments.regions.detector import boxes as geometry
from experiments.regions.detector.targets import Truth, box_error, sample_anchors, sample_proposals
from experiments.regions.layers import Mlp, linear, take
from experiments.shared.layers import at_least_float32, normal
from jaxpar.models import ResNet

ANCHOR_SAMPLES = 256
NMS_THRESHOLD = 0.7
_OFFSET_SCALE = (10.0, 10.0, 5.0, 5.0)
_CHUNK = 128  # Proposals pooled at a time in `detect`; at full size, 1,000 would take 0.5 GB for each image.


@dataclass(frozen=True)
class DetectorConfig:
    regions: int
    image_size: int
    stride: int
    anchor_sizes: tuple[float, ...]
    anchor_ratios: tuple[float, ...]
    train_proposals: int
    test_proposals: int
    proposal_samples: int
    roi_size: int
    width: int
    torchvision_anchors: bool = field(default=False, repr=False)  # Their corners and spacing are whole pixels.


class Detections(NamedTuple):
    """`[batch, regions, ...]`. A region that isn't `detected` has a box and a feature of zeros."""

    boxes: jax.Array
    features: jax.Array
    detected: jax.Array


class Proposer(nnx.Module):
    """The region proposal network."""

    def __init__(self, channels: int, config: DetectorConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        per_cell = len(config.anchor_sizes) * len(config.anchor_ratios)
        self.conv = nnx.Conv(channels, channels, (3, 3), kernel_init=normal(0.01), rngs=rngs)
        self.objectness = linear(channels, per_cell, rngs, 0.01)
        self.offsets = linear(channels, 4 * per_cell, rngs, 0.01)

    @property
    def anchors(self) -> jax.Array:
        config = self.config
        cells = math.ceil(config.image_size / config.stride)
        rounded = config.torchvision_anchors
        spacing = config.image_size // cells if rounded else config.stride
        return jnp.asarray(geometry.anchors(cells, spacing, config.anchor_sizes, config.anchor_ratios, rounded))

    def __call__(self, features: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each anchor's logit, `[batch, anchors]`, and offsets, `[batch, anchors, 4]`."""
        x = nnx.relu(self.conv(features))
        logits, offsets = self.objectness(x).reshape(len(x), -1), self.offsets(x).reshape(len(x), -1, 4)
        return at_least_float32(logits), at_least_float32(offsets)

    def propose(self, logits: jax.Array, offsets: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """The `count` likeliest boxes, `[batch, count, 4]`, and which of them survive suppression."""

        def of_one_image(logits: jax.Array, offsets: jax.Array) -> tuple[jax.Array, jax.Array]:
            _, best = jax.lax.top_k(logits, min(count, len(logits)))
            boxes = geometry.decode(offsets[best], self.anchors[best]).clip(0, self.config.image_size)
            return boxes, geometry.survivors(boxes, (boxes[:, 2:] - boxes[:, :2] >= 1e-3).all(-1), NMS_THRESHOLD)

        return jaxpar.parallel.per_device(jax.vmap(of_one_image))(*jax.lax.stop_gradient((logits, offsets)))

    def terms(self, logits: jax.Array, offsets: jax.Array, truth: Truth, keys: jax.Array) -> dict[str, jaxpar.Mean]:
        draw = jax.vmap(lambda key, truth: sample_anchors(key, self.anchors, truth, ANCHOR_SAMPLES))
        sample = jaxpar.parallel.per_device(draw)(keys, truth)
        wrongness = optax.sigmoid_binary_cross_entropy(take(logits, sample.places), sample.positive)
        target = geometry.encode(sample.box, self.anchors[sample.places])
        return {
            "objectness": jaxpar.Mean(wrongness, sample.used),
            "proposal_box": jaxpar.Mean(box_error(take(offsets, sample.places), target, sample.positive), sample.used),
        }


class Detector(nnx.Module):
    def __init__(self, backbone: ResNet, config: DetectorConfig, rngs: nnx.Rngs) -> None:
        self.config, self.backbone = config, backbone
        channels = backbone.channels[len(backbone.stages) - 1]
        self.proposer = Proposer(channels, config, rngs)
        self.head = Mlp((config.roi_size**2 * channels, config.width, config.width), rngs)
        self._new_outputs(rngs)
        self.feature = linear(channels, config.width, rngs)

    def _new_outputs(self, rngs: nnx.Rngs) -> None:
        config = self.config
        self.classes = linear(config.width, 1 + config.regions, rngs, 0.01)  # The first is the background.
        self.offsets = linear(config.width, 4 * config.regions, rngs, 0.001)

    def change_regions(self, old: Sequence[str], new: Sequence[str], rngs: nnx.Rngs) -> None:
        """The background, and each region that is in both lists, keeps what it has learned."""
        classes, offsets = self.classes, self.offsets
        self.config = self.proposer.config = replace(self.config, regions=len(new))
        self._new_outputs(rngs)
        kept = np.array([(old.index(name), new.index(name)) for name in new if name in old], int).reshape(-1, 2)
        for before, after, (source, target) in (
            (classes, self.classes, np.vstack([[0, 0], kept + 1]).T),
            (offsets, self.offsets, 4 * kept.T[..., None] + np.arange(4)),
        ):
            for name in ("kernel", "bias"):
                learned, fresh = getattr(before, name), getattr(after, name)
                fresh.set_value(fresh[...].at[..., target].set(learned[...][..., source]))

    def detect(self, images: jax.Array) -> Detections:
        features = self.backbone(images)[-1]
        return self._detect(features, *self.proposer.propose(*self.proposer(features), self.config.test_proposals))

    def at(self, images: jax.Array, boxes: jax.Array, present: jax.Array) -> Detections:
        """Takes the given boxes, `[batch, any number, 4]`, as if they had been detected."""
        return self._detections(self.backbone(images)[-1], boxes, boxes, present)

    def learn(
        self, images: jax.Array, truth: Truth, keys: jax.Array, training: bool
    ) -> tuple[Detections, dict[str, jaxpar.Mean]]:
        """Only in `training` do the true boxes join the proposals. Otherwise the detections are those of `detect`."""
        config, features = self.config, self.backbone(images)[-1]
        anchor_keys, proposal_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        outputs = self.proposer(features)
        proposals, valid = self.proposer.propose(
            *outputs, config.train_proposals if training else config.test_proposals
        )
        if training:
            proposals, valid = jnp.concatenate([proposals, truth.boxes], 1), jnp.concatenate([valid, truth.present], 1)

        draw = jax.vmap(functools.partial(sample_proposals, count=config.proposal_samples))
        sample = jaxpar.parallel.per_device(draw)(proposal_keys, proposals, valid, truth)
        drawn = take(proposals, sample.places)
        logits, offsets = self._classify(features, drawn)
        labels = jnp.where(sample.positive, sample.region + 1, 0)
        own_offsets = jnp.take_along_axis(offsets, sample.region[..., None, None], 2)[:, :, 0]
        target = geometry.encode(sample.box, drawn) * jnp.asarray(_OFFSET_SCALE)
        terms = self.proposer.terms(*outputs, truth, anchor_keys) | {
            "region_class": jaxpar.Mean(optax.softmax_cross_entropy_with_integer_labels(logits, labels), sample.used),
            "region_box": jaxpar.Mean(box_error(own_offsets, target, sample.positive), sample.used),
        }
        if training:
            return self._one_per_region(features, drawn, sample.used, logits, offsets), terms
        return self._detect(features, proposals, valid), terms

    def _classify(self, features: jax.Array, proposals: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Logits, `[batch, proposals, 1 + regions]`, and offsets, `[batch, proposals, regions, 4]`."""
        pooled = geometry.roi_align(features, proposals / self.config.stride, self.config.roi_size)
        x = nnx.relu(self.head(pooled.reshape(*pooled.shape[:2], -1)))
        return at_least_float32(self.classes(x)), at_least_float32(self.offsets(x)).reshape(*x.shape[:2], -1, 4)

    def _detect(self, features: jax.Array, proposals: jax.Array, valid: jax.Array) -> Detections:
        batch, count = valid.shape
        chunks = math.ceil(count / _CHUNK)
        padded = jnp.pad(proposals, ((0, 0), (0, -count % chunks), (0, 0))).reshape(batch, chunks, -1, 4)
        outputs = jax.lax.map(lambda chunk: self._classify(features, chunk), padded.swapaxes(0, 1))
        logits, offsets = (x.swapaxes(0, 1).reshape(batch, -1, *x.shape[3:])[:, :count] for x in outputs)
        return self._one_per_region(features, proposals, valid, logits, offsets)

    def _one_per_region(
        self, features: jax.Array, proposals: jax.Array, valid: jax.Array, logits: jax.Array, offsets: jax.Array
    ) -> Detections:
        winners, detected = elect(logits, valid)
        chosen = take(proposals, winners)
        own_offsets = jnp.take_along_axis(offsets, winners[:, None, :, None], 1)[:, 0]
        boxes = geometry.decode(own_offsets / jnp.asarray(_OFFSET_SCALE), chosen).clip(0, self.config.image_size)
        return self._detections(features, chosen, boxes, detected)

    def _detections(self, features: jax.Array, chosen: jax.Array, boxes: jax.Array, detected: jax.Array) -> Detections:
        """A region's feature is pooled from its `chosen` proposal, not from the box that is refined from that."""
        pooled = geometry.roi_align(features, chosen / self.config.stride, self.config.roi_size, averaged=True)
        kept = detected[..., None]
        return Detections(jnp.where(kept, boxes, 0), jnp.where(kept, self.feature(pooled[:, :, 0]), 0), detected)


def elect(logits: jax.Array, valid: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each proposal votes for its likeliest region. Returns each region's surest voter, and whether it has any."""
    scores = jax.nn.log_softmax(logits)[..., 1:]
    votes = valid[..., None] & (scores.argmax(-1, keepdims=True) == jnp.arange(scores.shape[-1]))
    return jnp.where(votes, scores, -jnp.inf).argmax(-2), votes.any(-2)
