"""Tiny ResNets for tests, and weight files for them."""

import jax
import numpy as np
import pytest
from flax import nnx

from jaxpar.models._resnet import ARCHITECTURES

TINY = ["--arch", "resnet18", "--width", 4]


@pytest.fixture
def shallow(monkeypatch):
    """Leaves ResNet-18 one block in each stage, and hurries the compiler, which takes most of a test's time."""
    monkeypatch.setitem(ARCHITECTURES, "resnet18", (2, (1, 1, 1, 1)))
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def flat_weights(model):
    leaves = jax.tree.leaves(nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat)))
    return np.concatenate([np.ravel(leaf) for leaf in leaves])


def random_tensors(layout="timm", *, classes=3, depth=1, width=4):
    """The tensors of a ResNet of basic blocks, named and shaped as PyTorch stores them."""
    rng, tensors = np.random.default_rng(0), {}

    def add(timm_conv, timm_norm, hugging_face, *shape):
        names = {"timm": (timm_conv, timm_norm), "hf": (f"{hugging_face}.convolution", f"{hugging_face}.normalization")}
        conv, norm = names[layout]
        tensors[f"{conv}.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        for name, middle in {"weight": 1, "bias": 0.1, "running_mean": 0, "running_var": 1}.items():
            tensors[f"{norm}.{name}"] = rng.normal(middle, 0.1, shape[0]).astype(np.float32)
        tensors[f"{norm}.num_batches_tracked"] = np.array(9)

    add("conv1", "bn1", "resnet.embedder.embedder", width, 3, 7, 7)
    inputs = width
    for stage in range(4):
        outputs = width << stage
        for block in range(depth):
            timm, hf = f"layer{stage + 1}.{block}", f"resnet.encoder.stages.{stage}.layers.{block}"
            add(f"{timm}.conv1", f"{timm}.bn1", f"{hf}.layer.0", outputs, inputs, 3, 3)
            add(f"{timm}.conv2", f"{timm}.bn2", f"{hf}.layer.1", outputs, outputs, 3, 3)
            if inputs != outputs:
                add(f"{timm}.downsample.0", f"{timm}.downsample.1", f"{hf}.shortcut", outputs, inputs, 1, 1)
            inputs = outputs
    if classes:
        head = "fc" if layout == "timm" else "classifier.1"
        tensors[f"{head}.weight"] = rng.normal(0, 0.1, (classes, inputs)).astype(np.float32)
        tensors[f"{head}.bias"] = rng.normal(0, 0.1, classes).astype(np.float32)
    return tensors


def save_tensors(file, tensors):
    file.parent.mkdir(parents=True, exist_ok=True)
    pytest.importorskip("safetensors.numpy").save_file(tensors, file)
    return str(file)
