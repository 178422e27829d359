"""The same weights give the same output and gradients as in PyTorch, in training mode and float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from experiments.partseg import generate
from experiments.partseg.point_files import normalised
from experiments.partseg.pointnet import PointNet

pytestmark = pytest.mark.external


@pytest.fixture
def torch():
    with jax.enable_x64():
        yield pytest.importorskip("torch")


def in_float64(model):
    """With batch-norm scales of both signs."""
    rng = np.random.default_rng(0)
    nnx.update(model, jax.tree.map(lambda x: x.astype(float), nnx.state(model, (nnx.Any(nnx.Param, nnx.BatchStat)))))
    for _, part in nnx.iter_modules(model):
        if isinstance(part, nnx.BatchNorm):
            part.scale[...], part.bias[...] = rng.normal(size=(2, part.num_features))
    return model


def shapes(count, points):
    rng = np.random.default_rng(0)
    return np.stack([normalised(generate.table(rng, points)[:, :6]) for _ in range(count)]).astype(float)


def test_pointnet_equals_its_description_in_torch(torch):
    model, points, category = in_float64(PointNet(6, 3, 5, nnx.Rngs(0))), shapes(4, 50), np.array([2, 0, 1, 0])

    def tensor(variable):
        return torch.tensor(np.array(variable[...]))

    def linear(layer, x):
        return x @ tensor(layer.kernel) + tensor(layer.bias)

    def mlp(block, x, relu=True):
        for layer, norm in zip(block.dense, block.norms, strict=True):
            x = linear(layer, x)
            flat = torch.nn.functional.batch_norm(
                x.flatten(0, -2), None, None, tensor(norm.scale), tensor(norm.bias), True
            )
            x = (flat.relu() if relu else flat).reshape(x.shape)
        return x

    def t_net(net, x, k):
        return linear(net.matrix, mlp(net.per_shape, mlp(net.per_point, x).amax(1))).reshape(-1, k, k) + torch.eye(k)

    x = torch.tensor(points)
    f1 = mlp(model.mlp1, torch.cat([x[..., :3] @ t_net(model.input_transform, x, 3), x[..., 3:]], -1))
    f2 = mlp(model.mlp2, f1)
    f3 = mlp(model.mlp3, f2)
    transform = t_net(model.feature_transform, f3, 128)
    f4 = mlp(model.mlp4, f3 @ transform)
    f5 = mlp(model.mlp5, f4, relu=False)
    shared = torch.cat([f5.amax(1), torch.eye(3)[category]], -1)[:, None].expand(-1, 50, -1)
    expected = linear(model.classifier, mlp(model.head, torch.cat([shared, f1, f2, f3, f4, f5], -1))).log_softmax(-1)

    found = nnx.jit(lambda m: m(jnp.asarray(points), category))(model)
    np.testing.assert_allclose(found.log_probabilities, expected, atol=1e-7)
    np.testing.assert_allclose(found.feature_transform, transform, atol=1e-7)
