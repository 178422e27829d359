import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image

import jaxpar
from experiments.cifar import batch_augment, image_augment
from experiments.cifar.convmixer import ConvMixer
from experiments.cifar.depthwise import depthwise_conv
from experiments.cifar.experiment import Cifar, one_cycle
from experiments.cifar.losses import soft_cross_entropy, tree_cross_entropy
from experiments.cifar.resnet import ResNet
from experiments.cifar.settings import CifarSettings
from experiments.cifar.trees import Tree, tree_nodes
from experiments.shared.experiment import RunLength
from tests.experiments.cifar.files import random_images

TARGET = np.array([[0.7, 0.3, 0]], np.float32)
SMALL_TREE = (((0, 1), (2,)), ((0,), (1,)))


class Constant(nnx.Module):
    def __init__(self, outputs):
        self.outputs = nnx.Param(jnp.asarray([outputs]))

    def __call__(self, images):
        return self.outputs[...]


def constant_tree(nodes, outputs):
    outputs = iter(outputs)
    return Tree(nodes, lambda _: Constant(next(outputs)))


def logit(probabilities):
    return np.log(probabilities) - np.log1p(-np.asarray(probabilities))


def parameter_count(build):
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(nnx.state(nnx.eval_shape(build), nnx.Param)))


def test_the_ordinary_loss():
    assert soft_cross_entropy(jnp.array([[2.0, 1, 0]]), TARGET) == pytest.approx(0.7076, abs=1e-4)


def test_the_tree_scores_and_loss():
    log_scores = constant_tree(SMALL_TREE, logit([[0.8, 0.4], [0.9, 0.3]]))(None)

    np.testing.assert_allclose(np.exp(log_scores), [[0.72, 0.24, 0.4]], rtol=1e-5)
    assert tree_cross_entropy(log_scores, TARGET) == pytest.approx(0.9656, abs=1e-4)


def test_a_tree_whose_scores_all_underflow_still_learns():
    tree = constant_tree(SMALL_TREE, np.float16([[-200, -400], [-200, -200]]))

    loss, gradient = nnx.jit(nnx.value_and_grad(lambda tree: tree_cross_entropy(tree(None), TARGET)[0]))(tree)

    assert loss == pytest.approx(math.log(3), abs=1e-4)
    assert all(np.isfinite(leaf).all() and np.any(leaf) for leaf in jax.tree.leaves(gradient))


def test_each_class_is_scored_by_its_own_superclass():
    rng = np.random.default_rng(0)
    superclass = rng.permutation(np.arange(100) // 5).tolist()
    root, leaves = rng.uniform(0.1, 0.9, 20), rng.uniform(0.1, 0.9, (20, 5))

    scores = np.exp(constant_tree(tree_nodes("superclasses", 100, superclass), [logit(root), *logit(leaves)])(None))

    expected = [root[group] * leaves[group, superclass[:label].count(group)] for label, group in enumerate(superclass)]
    np.testing.assert_allclose(scores[0], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "classes", "branches"), [("cifar10", 10, [2, 2, 2, 2, 3, 2, 2, 2]), ("tens", 100, [10] * 11)]
)
def test_each_node_splits_one_branch_of_another(kind, classes, branches):
    nodes = tree_nodes(kind, classes)
    undecided = [tuple(range(classes)), *(branch for node in nodes for branch in node if len(branch) > 1)]

    assert [len(node) for node in nodes] == branches
    assert sorted(tuple(sorted(sum(node, ()))) for node in nodes) == sorted(undecided)


@pytest.mark.parametrize(("kind", "message"), [("cifar10", "has 7"), ("tens", "one group"), ("superclasses", "coarse")])
def test_a_tree_that_does_not_fit_the_data_is_refused(kind, message):
    with pytest.raises(jaxpar.InputError, match=message):
        tree_nodes(kind, 7)


def test_published_parameter_counts():
    assert parameter_count(lambda: ConvMixer(2, rngs=nnx.Rngs(0))) == 589_826
    assert parameter_count(lambda: ResNet(10, rngs=nnx.Rngs(0))) == 272_474


def test_the_cpu_depthwise_convolution_equals_xlas():
    x, kernel = (np.random.default_rng(0).normal(size=shape).astype("f4") for shape in [(2, 6, 4, 3), (5, 5, 1, 3)])
    layout = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": 3}

    def value_and_gradients(conv):
        value, backward = jax.vjp(lambda x, kernel: conv(x, kernel, (1, 1), "SAME", **layout), x, kernel)
        return value, *backward(jnp.sin(value))

    ours, theirs = (
        jax.jit(value_and_gradients, static_argnums=0)(c) for c in (depthwise_conv, jax.lax.conv_general_dilated)
    )
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_schedule_moves_once_per_epoch():
    rate, momentum = one_cycle(1.0, RunLength(steps=30, steps_per_epoch=3))
    rates = [0.04, 0.52, 1, 0.950485, 0.811746, 0.611262, 0.388742, 0.188258, 0.049519, 4e-6]
    momenta = [0.95, 0.9, 0.85, 0.854952, 0.868826, 0.888874, 0.911126, 0.931174, 0.945048, 0.95]

    np.testing.assert_allclose(jax.jit(rate)(np.arange(30)), np.repeat(rates, 3), atol=1e-6)
    np.testing.assert_allclose(jax.jit(momentum)(np.arange(30)), np.repeat(momenta, 3), atol=1e-6)


def test_a_one_epoch_run_still_reaches_the_peak_rate():
    rate, _ = one_cycle(1.0, RunLength(steps=10, steps_per_epoch=10))

    assert rate(2) == pytest.approx(1)


def one_device_context(key, real, rows):
    return SimpleNamespace(
        key=key, valid=jnp.arange(rows) < real, index=jnp.arange(rows), gather=lambda x: x, training=True
    )


def test_mixing_weighs_targets_as_it_weighs_pixels():
    # Image i is 1 in channel i alone, so a mixed image's channel means must equal its target. Rows 5 and 6 are padding.
    images = jnp.broadcast_to(jnp.eye(7)[:, None, None], (7, 12, 10, 7))
    keys = jax.random.split(jax.random.key(0), 400)

    mixed, targets = map(
        np.asarray,
        jax.jit(jax.vmap(lambda key: batch_augment.mix(images, jnp.eye(7), one_device_context(key, 5, 7), 0.5)))(keys),
    )

    share = targets[:, 0, 0, None, None]
    np.testing.assert_allclose(targets[:, :5], share * np.eye(5, 7) + (1 - share) * np.eye(5, 7)[::-1], atol=1e-5)
    np.testing.assert_allclose(mixed.mean((2, 3)), targets, atol=1e-5)
    own = mixed[:, 0, :, :, 0]
    is_cutmix = np.isin(own, (0, 1)).all((1, 2))
    assert is_cutmix.mean() == pytest.approx(0.5, abs=0.07)
    assert share[~is_cutmix].var() == pytest.approx(1 / 8, abs=0.02)  # That of Beta(0.5, 0.5).
    for pasted in own[is_cutmix] == 0:
        np.testing.assert_array_equal(pasted, np.outer(pasted.any(1), pasted.any(0)))


def test_training_targets_are_smoothed_and_test_targets_are_not():
    experiment = Cifar(CifarSettings(mix_alpha=0, augment="light"), {"classes": ["a", "b", "c"]})
    batch = {"image": np.zeros((1, 2, 2, 3), np.uint8), "label": np.array([0])}

    def loss(training):
        return experiment.loss(Constant([2.0, 1, 0]), batch, SimpleNamespace(training=training))[0]

    assert loss(training=False) == pytest.approx(0.4076, abs=1e-4)
    assert loss(training=True) == pytest.approx(0.4076 + 0.1 / 3 * (1 + 2), abs=1e-4)


def test_erasing_fills_one_box_with_noise_in_a_quarter_of_the_images():
    keys = jax.random.split(jax.random.key(0), 600)
    erased = np.asarray(jax.jit(jax.vmap(batch_augment.erase))(keys, jnp.zeros((600, 32, 32, 3))))

    boxes = [box for box in erased.any(-1) if box.any()]
    assert len(boxes) / 600 == pytest.approx(0.25, abs=0.05)
    assert erased[erased != 0].std() == pytest.approx(1, abs=0.02)
    for box in boxes:
        assert 0.015 < box.mean() < 0.36
        np.testing.assert_array_equal(box, np.outer(box.any(1), box.any(0)))


@pytest.mark.parametrize("name", image_augment.OPERATIONS)
def test_each_randaugment_operation_changes_the_picture_but_not_its_shape(name):
    image = Image.fromarray(random_images(1)[0] // 2 + 40)

    for strength in (-1, 0.9):
        changed = np.asarray(image_augment.OPERATIONS[name](image, strength))
        assert changed.shape == (32, 32, 3) and changed.std() > 0 and not np.array_equal(changed, image)


def test_augmentation_depends_on_the_generator_alone():
    image = Image.fromarray(random_images(1)[0])

    def views():
        return [image_augment.training_view(image, 32, "full", np.random.default_rng(n)).tobytes() for n in range(20)]

    assert views() == views()
    assert len(set(views())) == 20
