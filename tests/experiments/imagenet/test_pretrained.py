"""Published weights against PyTorch."""

import numpy as np
import pytest
from flax import nnx

from experiments.imagenet.experiment import Imagenet
from experiments.imagenet.settings import ImagenetSettings

pytestmark = pytest.mark.external


def timm_resnet18(name, x):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torch.nn import functional as F

    stored = load_file(hf_hub_download(name, "model.safetensors"))

    def layer(x, conv, norm, stride):
        kernel = stored[f"{conv}.weight"]
        statistics = (stored[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2), *statistics)

    x = F.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{number}" for stage in (1, 2, 3, 4) for number in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in stored else 1
        y = layer(layer(x, f"{block}.conv1", f"{block}.bn1", stride).relu(), f"{block}.conv2", f"{block}.bn2", 1)
        x = (y + (x if stride == 1 else layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2))).relu()
    return F.linear(x.mean((2, 3)), stored["fc.weight"], stored["fc.bias"])


def with_transformers(name, x):
    return pytest.importorskip("transformers").ResNetForImageClassification.from_pretrained(name).eval()(x).logits


@pytest.fixture
def sample(real_data):
    return real_data / "imagenet-sample/imagenet-sample.tar.gz"


@pytest.mark.parametrize(
    ("name", "reference"), [("timm/resnet18.a1_in1k", timm_resnet18), ("microsoft/resnet-50", with_transformers)]
)
def test_logits_equal_pytorchs(sample, name, reference):
    torch = pytest.importorskip("torch")
    experiment = Imagenet(ImagenetSettings(data=str(sample), weights=name), {})
    experiment.facts = experiment.pretrained_facts()
    model, data = experiment.initial_model(nnx.Rngs(0)), experiment.test_data()
    model.eval()
    examples = [data[index] for index in range(0, 500, 63)]
    images = np.stack([example["image"] for example in examples])

    logits = np.asarray(nnx.jit(lambda model, images: model(images))(model, images))

    normalised = (images - [123.675, 116.28, 103.53]) / [58.395, 57.12, 57.375]
    with torch.no_grad():
        expected = reference(name, torch.tensor(normalised, dtype=torch.float32).permute(0, 3, 1, 2)).numpy()
    print(f"{name}: the largest difference is {np.abs(logits - expected).max():.1e}")
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)
    assert (logits.argmax(-1) == [example["label"] for example in examples]).sum() >= 5
