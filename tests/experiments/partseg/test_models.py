import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from experiments.partseg.layers import Mlp, dense
from experiments.partseg.pointnet import PointNet, orthogonality_gap
from experiments.partseg.pointnet2 import MSG, SSG, PointNet2, Scale, SetAbstraction


@pytest.mark.parametrize(
    ("sizes", "channels", "expected"),
    [
        (None, 3, 8_342_395),
        (None, 6, 8_342_779),
        (SSG, 3, 1_411_250),
        (SSG, 6, 1_411_826),
        (MSG, 3, 1_740_958),
        (MSG, 6, 1_741_822),
    ],
)
def test_parameter_counts_are_the_published_ones(sizes, channels, expected):
    model = nnx.eval_shape(
        lambda: PointNet2(sizes, channels, 16, 50, nnx.Rngs(0)) if sizes else PointNet(channels, 16, 50, nnx.Rngs(0))
    )

    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))) == expected


def test_initial_weights_follow_the_recipe():
    usual, xavier = dense(100, 300, nnx.Rngs(0)), dense(100, 300, nnx.Rngs(0), xavier=True)

    for values in (usual.kernel[...], usual.bias[...]):
        np.testing.assert_allclose([values.min(), values.max()], [-0.1, 0.1], atol=0.003)
    np.testing.assert_allclose(np.std(xavier.kernel[...]), (2 / 400) ** 0.5, rtol=0.02)
    assert not xavier.bias[...].any()


def test_regulariser_and_its_gradient_at_the_identity():
    shear = [[1.0, 1.0], [0.0, 1.0]]  # A Aᵀ - I is [[1, 1], [1, 0]]; A (Aᵀ - I) would have the norm √2.
    matrices = jnp.array([2 * np.eye(2), shear, np.eye(2)])

    np.testing.assert_allclose(orthogonality_gap(matrices), [3 * 2**0.5, 3**0.5, 0], rtol=1e-6)
    assert (jax.grad(lambda m: orthogonality_gap(m).sum())(matrices)[2] == 0).all()


def plain(mlp, x):
    for layer, norm in zip(mlp.dense, mlp.norms, strict=True):
        x = nnx.relu(norm(layer(x)))
    return x


def scramble(model):
    """Gives batch norm negative scales too, and every layer a bias."""
    rng = np.random.default_rng(0)
    nnx.update(model, jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape)), nnx.state(model, nnx.Param)))
    nnx.update(model, jax.tree.map(lambda x: x.astype(float), nnx.state(model, nnx.BatchStat)))
    return model


def outcome(model, forward):
    """The output, the gradients and the new running statistics."""

    def loss(model):
        output = forward(model)
        return jnp.sin(output).sum(), output

    model = nnx.clone(model)
    gradients, output = nnx.jit(nnx.grad(loss, has_aux=True))(model)
    return jax.tree.leaves((output, gradients, nnx.state(model, nnx.BatchStat)))


def assert_same_outcome(model, fast, reference):
    for found, expected in zip(outcome(model, fast), outcome(model, reference), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("training", [True, False])
def test_pooling_before_the_last_norm_changes_nothing(training):
    x = np.random.default_rng(1).normal(size=(3, 4, 5, 2))
    x[1] = x[1, 0, 0]  # A shape with no variance, where the stand-ins' square root has no gradient.
    x[2, :, 3:] = x[2, :, :1]  # Short groups.
    mlp = Mlp(2, [6, 8], nnx.Rngs(0))
    mlp.train() if training else mlp.eval()

    def highest(model):
        # Not `max`, whose gradient compares with values that the tests' unoptimised compiler recomputes inexactly.
        values = plain(model, x)
        return jnp.take_along_axis(values, values.argmax(2, keepdims=True), 2)[:, :, 0]

    with jax.enable_x64():
        assert_same_outcome(scramble(mlp), lambda m: m.pool(m.project(x)), highest)


def test_separate_inputs_equal_joined_ones():
    rng = np.random.default_rng(1)
    shared, own = rng.normal(size=(3, 1, 2)), rng.normal(size=(3, 5, 4))
    joined = np.concatenate([np.repeat(shared, 5, 1), own], -1)

    with jax.enable_x64():
        assert_same_outcome(scramble(Mlp(6, [8], nnx.Rngs(0))), lambda m: m(shared, own), lambda m: plain(m, joined))


@pytest.mark.parametrize(("channels", "offsets_first"), [(2, True), (2, False), (9, True), (9, False)])
def test_set_abstraction_equals_gathering_first(channels, offsets_first):
    rng = np.random.default_rng(1)
    xyz, features = rng.uniform(size=(2, 6, 3)), rng.normal(size=(2, 6, channels))
    first = np.array([4, 1])
    # One centre, whose ball holds all points and keeps the first five.
    pair = [xyz[:, None, :5] - xyz[[0, 1], first][:, None, None], features[:, None, :5]]
    groups = np.concatenate(pair if offsets_first else pair[::-1], -1)
    stage = SetAbstraction(channels, 1, [Scale(2.0, 5, (6, 8))], offsets_first, nnx.Rngs(0))

    with jax.enable_x64():
        found = nnx.jit(lambda m: m(jnp.asarray(xyz), jnp.asarray(features), first)[1])(scramble(stage))
        np.testing.assert_allclose(found, nnx.jit(lambda m: plain(m.branches[0], groups).max(2))(stage), atol=1e-6)
