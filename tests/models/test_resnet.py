import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxpar
from experiments.shared.layers import resnet
from experiments.shared.resnet_weights import ResNetWeights
from jaxpar.models import ResNet
from jaxpar.models._resnet import halve_by_maximum
from tests.experiments.shared.resnets import flat_weights, random_tensors, save_tensors


def tiny(arch="resnet18", width=4, **options):
    return resnet(arch, width=width, rngs=nnx.Rngs(0), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "published"), {18: 11_689_512, 34: 21_797_672, 50: 25_557_032, 101: 44_549_160, 152: 60_192_808}.items()
)
def test_parameter_counts_are_the_published_ones(arch, published):
    model = nnx.eval_shape(lambda: ResNet(f"resnet{arch}", rngs=nnx.Rngs(0)))

    head = 1000 * (model.channels[-1] + 1)
    assert head + sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))) == published


@pytest.mark.parametrize(("last_stride", "last"), [(2, (8, 4)), (1, (16, 8))])
def test_the_stages_resolutions(last_stride, last):
    model = tiny("resnet50", last_stride=last_stride)
    model.eval()

    maps = jax.eval_shape(lambda images: model(images), jnp.zeros((1, 256, 128, 3)))

    assert [x.shape[1:] for x in maps] == [(64, 32, 16), (32, 16, 32), (16, 8, 64), (*last, 128)]


def test_the_seed_decides_hes_initial_weights():
    first, again, other = (resnet("resnet18", width=4, rngs=nnx.Rngs(seed)) for seed in (0, 0, 1))

    np.testing.assert_array_equal(flat_weights(first), flat_weights(again))
    assert not np.array_equal(flat_weights(first), flat_weights(other))
    assert np.std(np.asarray(first.stages[3][0].layers[0].conv.kernel)) == pytest.approx((2 / 9 / 32) ** 0.5, rel=0.05)


@pytest.mark.parametrize(
    ("layout", "prefix", "dtype"), [("timm", "", "f4"), ("hf", "", "f4"), ("timm", "module.", "f2")]
)
def test_tensors_land_in_their_layers(tmp_path, layout, prefix, dtype):
    stored = {prefix + key: x.astype(dtype) if x.ndim else x for key, x in random_tensors(layout, depth=2).items()}
    save_tensors(tmp_path / "model.safetensors", stored)
    weights = ResNetWeights(str(tmp_path))
    model, head = tiny(), nnx.Linear(32, 3, rngs=nnx.Rngs(0))

    weights.fill(model, head)

    expected = {key: x.astype(dtype) for key, x in random_tensors(depth=2).items()}
    assert (weights.arch, weights.width, weights.classes) == ("resnet18", 4, 3)
    assert flat_weights(model).dtype == np.float32
    kernel = model.stages[2][1].layers[0].conv.kernel[...]
    np.testing.assert_array_equal(kernel, np.einsum("oihw->hwio", expected["layer3.1.conv1.weight"]))
    np.testing.assert_array_equal(model.stages[1][0].shortcut.norm.var, expected["layer2.0.downsample.1.running_var"])
    np.testing.assert_array_equal(head.kernel, expected["fc.weight"].T)


def test_mismatched_keys_are_reported_and_nothing_is_loaded(tmp_path):
    tensors = random_tensors(depth=2)
    tensors["layer1.0.se.weight"] = tensors.pop("layer2.1.bn2.bias")
    tensors["bn1.weight"] = np.ones(5, np.float32)
    model = tiny()

    with pytest.raises(jaxpar.InputError) as error:
        ResNetWeights(save_tensors(tmp_path / "w.safetensors", tensors)).fill(model)

    for part in (
        "1 missing (layer2.1.bn2.bias)",
        "1 unexpected (layer1.0.se.weight)",
        "shape (bn1.weight is [5], not [4])",
    ):
        assert part in str(error.value)
    np.testing.assert_array_equal(flat_weights(model), flat_weights(tiny()))


def test_another_arch_gets_the_flags_that_fit(tmp_path):
    weights = ResNetWeights(save_tensors(tmp_path / "w.safetensors", random_tensors(depth=2)))

    with pytest.raises(jaxpar.InputError, match="--arch resnet18 --width 4"):
        weights.fill(tiny("resnet34"))


def test_unusable_weights_are_explained(tmp_path):
    save_tensors(tmp_path / "bert.safetensors", {"embeddings.weight": np.zeros(2, np.float32)})
    save_tensors(tmp_path / "v1/model.safetensors", random_tensors("hf"))
    (tmp_path / "v1/config.json").write_text('{"downsample_in_bottleneck": true}')
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "v1/model.safetensors").read_bytes()[:-9])
    (tmp_path / "torch.pth").write_bytes(b"PK\x03\x04")

    for name, message in {
        "bert.safetensors": "not a ResNet.*embeddings.weight",
        "v1": "Give v1.5",
        "cut.safetensors": "damaged",
        "torch.pth": "damaged",
        "absent.safetensors": "doesn't exist",
        "": "has no model.safetensors",
    }.items():
        with pytest.raises(jaxpar.InputError, match=message):
            ResNetWeights(str(tmp_path / name))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_max_pools_gradient_keeps_rows_on_their_devices(dtype):
    by_rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "rows"), jax.P("rows"))
    x = jax.device_put(np.ones((4, 6, 6, 2), jnp.dtype(dtype)), by_rows)
    gradient = jax.jit(jax.grad(lambda x: halve_by_maximum(x).sum()))
    assert "all-gather" not in gradient.lower(x).compile().as_text()
