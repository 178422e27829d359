"""The detector's parts against loops written from their definitions."""

import itertools
import math

import jax
import numpy as np
import pytest

from experiments.regions.detector import boxes as geometry
from experiments.regions.detector.model import elect
from experiments.regions.detector.targets import Truth, box_error, sample_anchors, sample_proposals


def random_boxes(seed, count, side=20):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, side, (count, 2))
    return np.concatenate([corners, corners + rng.uniform(4, 12, (count, 2))], 1).astype(np.float32)


def iou(a, b):
    shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def test_suppression_equals_the_greedy_loop():
    survivors = jax.jit(geometry.survivors)
    chain = np.array([[x, 0, x + 10, 10] for x in range(0, 180, 3)], np.float32)  # Each hides only the next.
    for boxes in (chain, *(random_boxes(seed, 60) for seed in range(5))):
        valid, kept = np.arange(60) % 17 != 4, []
        for place in np.flatnonzero(valid):
            if all(iou(boxes[place], boxes[earlier]) <= 0.4 for earlier in kept):
                kept.append(place)
        assert np.flatnonzero(survivors(boxes, valid, 0.4)).tolist() == kept


def bilinear(features, y, x):
    last = len(features) - 1
    if min(y, x) < -1 or max(y, x) > last + 1:
        return np.zeros(features.shape[-1])
    y, x = np.clip([y, x], 0, last)
    top, left = int(y), int(x)
    rows = features[top] * (1 - y + top) + features[min(top + 1, last)] * (y - top)
    return rows[left] * (1 - x + left) + rows[min(left + 1, last)] * (x - left)


def test_roi_align_averages_four_bilinear_samples_in_each_bin():
    features = np.random.default_rng(0).normal(size=(1, 5, 5, 3)).astype(np.float32)
    boxes = np.array([[[0.3, 1.1, 3.7, 2.9], [2, 2, 2.2, 2.1], [-3, 3, 2, 8], [0, 0, 5, 5]]], np.float32)
    expected = np.zeros((4, 3, 3, 3))
    for n, row, column in np.ndindex(4, 3, 3):
        x1, y1, x2, y2 = boxes[0, n]
        for dy, dx in itertools.product((0.25, 0.75), repeat=2):
            y, x = y1 + (row + dy) * max(y2 - y1, 1) / 3, x1 + (column + dx) * max(x2 - x1, 1) / 3
            expected[n, row, column] += bilinear(features[0], y, x) / 4

    bins, mean = jax.jit(lambda f, b: [geometry.roi_align(f, b, 3, averaged=a) for a in (False, True)])(features, boxes)

    np.testing.assert_allclose(bins[0], expected.reshape(4, 9, 3), atol=1e-5)
    np.testing.assert_allclose(mean[0, :, 0], expected.mean((1, 2)), atol=1e-5)


def test_offsets_and_their_error_by_hand():
    reference, box = np.float32([0, 0, 10, 20]), np.float32([5, 0, 25, 20])

    @jax.jit
    def computed():
        offsets = geometry.encode(box, reference)
        return offsets, geometry.decode(offsets, reference), box_error(np.float32([1, 0.1, 0, 0]), 0 * box, True)

    offsets, decoded, error = computed()
    np.testing.assert_allclose(offsets, [1, 0, math.log(2), 0], atol=1e-6)
    np.testing.assert_allclose(decoded, box, atol=1e-5)
    assert error == pytest.approx((1 - 1 / 18) + 0.5 * 0.1**2 * 9)


def test_anchors_go_row_by_row_with_height_over_width():
    anchors = geometry.anchors(2, 16, sizes=(10,), ratios=(1, 4)).reshape(2, 2, 2, 4)

    np.testing.assert_allclose(anchors[0, 1], [[11, -5, 21, 5], [13.5, -10, 18.5, 10]])


def test_a_region_takes_its_surest_voter_and_no_other():
    scores = [[0.1, 0.6, 0.2, 0.1], [0.1, 0.5, 0.4, 1e-9], [0.7, 0.1, 0.2, 1e-9], [0.01, 0.01, 0.01, 0.97]]

    winners, detected = jax.jit(elect)(np.log(scores), np.array([True, True, True, False]))

    assert detected.tolist() == [True, True, False]
    assert winners[:2].tolist() == [0, 2]


@jax.jit
def samples(candidates, truth):
    key, valid = jax.random.key(0), np.arange(len(candidates)) % 2 == 0
    return sample_anchors(key, candidates, truth, 8), sample_proposals(key, candidates, valid, truth, 400)


@pytest.mark.parametrize("present", [0, 3, 9])
def test_samples_follow_the_thresholds_and_never_an_absent_box(present):
    candidates, truth = random_boxes(0, 300), Truth(random_boxes(1, 9), np.arange(9) < present)
    overlaps = np.array([[iou(box, true) for true in truth.boxes[:present]] + [0] for box in candidates])
    best_of_a_region = set(overlaps[:, :present].argmax(0))

    anchors, proposals = jax.device_get(samples(candidates, truth))

    assert anchors.used.all() and len(set(anchors.places)) == 8
    assert anchors.positive.sum() == min(4, len(best_of_a_region | set(np.flatnonzero(overlaps.max(1) >= 0.7))))
    for place, positive in zip(anchors.places, anchors.positive, strict=True):
        overlap = overlaps[place].max()
        assert (overlap >= 0.7 or place in best_of_a_region) if positive else overlap < 0.3
    assert sorted(proposals.places[proposals.used]) == list(range(0, 300, 2))
    np.testing.assert_array_equal(proposals.positive, proposals.used & (overlaps[proposals.places].max(1) >= 0.5))
    matched = proposals.places[proposals.positive]
    np.testing.assert_array_equal(proposals.box[proposals.positive], truth.boxes[overlaps[matched].argmax(1)])
