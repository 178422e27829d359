"""The point operations against loops in NumPy. Coordinates on a grid are exact, and make duplicates and ties common."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from experiments.partseg import geometry

farthest_points = jax.jit(geometry.farthest_points, static_argnums=1)
ball_query = jax.jit(geometry.ball_query, static_argnums=3)
interpolate = jax.jit(geometry.interpolate)

seeds, grids = st.integers(0, 2**32 - 1), st.sampled_from([1, 2, 4, 64])


def cloud(rng, count, grid):
    return (rng.integers(grid, size=(count, 3)) / grid).astype(np.float32)


def distance(a, b):
    return float(np.sum((a.astype(np.float64) - b) ** 2))


@pytest.mark.parametrize(("points", "count"), [(1, 2), (40, 12)])
@settings(max_examples=25)
@given(seed=seeds, grid=grids)
def test_farthest_points_equal_brute_force(points, count, seed, grid):
    rng = np.random.default_rng(seed)
    xyz, expected = cloud(rng, points, grid), [int(rng.integers(points))]
    while len(expected) < count:
        expected.append(int(np.argmax([min(distance(point, xyz[i]) for i in expected) for point in xyz])))

    assert farthest_points(xyz, count, expected[0]).tolist() == expected


@pytest.mark.parametrize(("points", "size"), [(5, 8), (64, 64), (101, 40)])
@settings(max_examples=25)
@given(seed=seeds, grid=grids, radius=st.sampled_from([0.0, 0.25, 0.5, 0.75, 2.0]))
def test_ball_query_equals_brute_force(points, size, seed, grid, radius):
    rng = np.random.default_rng(seed)
    xyz = cloud(rng, points, grid)
    far_away = np.full((1, 3), 9, np.float32)
    centres = np.concatenate([xyz[-2:], cloud(rng, 3, grid), far_away])
    expected = []
    for centre in centres:
        members = [i for i, point in enumerate(xyz) if distance(point, centre) <= radius**2][:size] or [0]
        expected.append(members + members[:1] * (size - len(members)))

    assert ball_query(xyz, centres, radius, size).tolist() == expected


@pytest.mark.parametrize("coarse", [1, 2, 11])
@settings(max_examples=25)
@given(seed=seeds, grid=grids)
def test_interpolation_equals_brute_force(coarse, seed, grid):
    rng = np.random.default_rng(seed)
    xyz, coarse_xyz = cloud(rng, 20, grid), cloud(rng, coarse, grid)
    features = rng.normal(size=(coarse, 4)).astype(np.float32)
    expected = []
    for point in xyz:
        nearest = sorted((distance(point, other), i) for i, other in enumerate(coarse_xyz))[:3]
        expected.append(np.average([features[i] for _, i in nearest], 0, [1 / (d + 1e-8) for d, _ in nearest]))

    np.testing.assert_allclose(interpolate(xyz, coarse_xyz, features), expected, atol=1e-5)
