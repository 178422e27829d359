"""The originals' checkpoints, against small forward passes that read a state dict by the originals' own names."""

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jaxpar
from experiments.partseg import original as partseg
from experiments.partseg.pointnet import PointNet
from experiments.partseg.pointnet2 import MSG, SSG, PointNet2
from experiments.shared import runner
from tests.experiments.partseg.datasets import write_dataset
from tests.experiments.shared.commands import refusal, run
from tests.experiments.shared.resnets import random_tensors, save_tensors
from tests.experiments.video.datasets import write_fades

RNG = np.random.default_rng(0)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def saved(torch, path, tensors, wrapper=None):
    state = {name: torch.tensor(tensor) for name, tensor in tensors.items()}
    torch.save({wrapper: state, "epoch": 3} if wrapper else state, path)
    return str(path)


def normed(torch, state, name, x):
    names = ("running_mean", "running_var", "weight", "bias")
    return torch.nn.functional.batch_norm(x, *(torch.tensor(state[f"{name}.{part}"]) for part in names))


def resnet_features(torch, state, prefix, pixels, *, stem_relu=True, last_stride=2, shift=None):
    def layer(x, conv, norm, stride=1):
        if f"{prefix}{conv}.net.weight" in state:
            x, conv = shift(x), f"{conv}.net"
        kernel = torch.tensor(state[f"{prefix}{conv}.weight"])
        return normed(torch, state, prefix + norm, torch.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2))

    x = torch.tensor((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float().permute(0, 3, 1, 2)
    x = layer(x, "conv1", "bn1", 2)
    x = torch.max_pool2d(x.relu() if stem_relu else x, 3, 2, 1)
    for stage, stride in enumerate((1, 2, 2, last_stride), 1):
        for number in (0, 1):
            at, step = f"layer{stage}.{number}", 1 if number else stride
            y = layer(layer(x, f"{at}.conv1", f"{at}.bn1", step).relu(), f"{at}.conv2", f"{at}.bn2")
            x = (y + (x if number or stage == 1 else layer(x, f"{at}.downsample.0", f"{at}.downsample.1", step))).relu()
    return x.mean((2, 3))


def loaded(name, **flags):
    experiment, model = runner._from_weights(name, {key: str(value) for key, value in flags.items()})
    model.eval()
    return experiment, model


def assert_exports_as(capsys, tmp_path, name, data, weights, expected, but=()):
    run(capsys, name, "export", "--weights", weights, "--data", data, "--to", tmp_path / "out.safetensors")
    found = load_file(tmp_path / "out.safetensors")
    assert set(found) == set(expected)
    for key in found:
        assert key in but or "num_batches" in key or np.array_equal(found[key], expected[key]), key


@pytest.mark.external
def test_the_strong_baseline_has_no_relu_in_its_stem(torch, tmp_path, capsys):
    state = {f"base.{name}": tensor for name, tensor in random_tensors(classes=0, depth=2).items()}
    state |= {
        f"bottleneck.{name}": RNG.uniform(0.5, 1, 32).astype("f4") for name in ("weight", "running_mean", "running_var")
    }
    state |= {"bottleneck.bias": np.zeros(32, "f4"), "bottleneck.num_batches_tracked": np.array(1)}
    state |= {"classifier.weight": RNG.normal(size=(5, 32)).astype("f4")}
    weights, pixels = saved(torch, tmp_path / "model.pth", state), RNG.integers(256, size=(2, 32, 16, 3), dtype="u1")

    _, model = loaded("reid", weights=weights, data=tmp_path)

    features = resnet_features(torch, state, "base.", pixels, stem_relu=False, last_stride=1)
    expected = torch.nn.functional.normalize(normed(torch, state, "bottleneck", features))
    np.testing.assert_allclose(nnx.jit(lambda model: model.embed(pixels))(model), expected, atol=1e-5)
    assert_exports_as(capsys, tmp_path, "reid", tmp_path, weights, state)


@pytest.mark.external
@pytest.mark.parametrize("every", [1, 2])
def test_tsm_shifts_the_other_way_round(torch, tmp_path, capsys, every):
    state = {
        f"base_model.{name}".replace("base_model.fc", "new_fc"): x
        for name, x in random_tensors(depth=2, width=8).items()
    }
    for name in [f"base_model.layer{stage}.{n}.conv1." for stage in (1, 2, 3, 4) for n in range(0, 2, every)]:
        state[f"{name}net.weight"] = state.pop(f"{name}weight")
    file = tmp_path / "TSM_something_RGB_resnet18_shift8_blockres_avg_segment3_e45.pth"
    weights = saved(torch, file, {f"module.{name}": tensor for name, tensor in state.items()}, "state_dict")
    data, clips = write_fades(tmp_path / "set", {"val": 2}), RNG.integers(256, size=(2, 3, 24, 24, 3), dtype="u1")

    def shift(x):
        x, fold = x.unflatten(0, (2, 3)), x.shape[1] // 8
        out = torch.zeros_like(x)
        out[:, :-1, :fold], out[:, 1:, fold : 2 * fold] = x[:, 1:, :fold], x[:, :-1, fold : 2 * fold]
        out[:, :, 2 * fold :] = x[:, :, 2 * fold :]
        return out.flatten(0, 1)

    experiment, model = loaded("video", weights=weights, data=data)

    features = resnet_features(torch, state, "base_model.", clips.reshape(6, 24, 24, 3), shift=shift).numpy()
    expected = (features @ state["new_fc.weight"].T + state["new_fc.bias"]).reshape(2, 3, -1).mean(1)
    np.testing.assert_allclose(nnx.jit(lambda model: model(clips))(model), expected, atol=1e-5)
    assert (experiment.settings.frames, experiment.settings.crop_fraction) == (3, 0.875)
    assert_exports_as(capsys, tmp_path, "video", data, weights, state)
    other = file.rename(str(file).replace("shift8", "shift4"))
    assert "shifts 1/4" in refusal(capsys, "video", "eval", "--weights", other, "--data", data)


def random_state(build):
    """The names and shapes are ours, which the tests below and the published sizes pin down."""
    model = nnx.eval_shape(build)
    values = lambda x: RNG.uniform(0.5, 1, x.shape) if x.ndim == 1 else RNG.normal(0, x.shape[0] ** -0.5, x.shape)  # noqa: E731
    state = nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat))
    nnx.update(model, nnx.map_state(lambda _, x: x.replace(values(x.get_value()).astype("f4")), state))
    return partseg.tensors_of(model)


@pytest.mark.external
def test_pointnet_with_one_of_shapenets_categories(torch, tmp_path):
    state = random_state(lambda: PointNet(3, 16, 50, nnx.Rngs(0)))
    weights = saved(torch, tmp_path / "best_model.pth", state, "model_state_dict")
    data = write_dataset(tmp_path / "set", [("Chair", "03001627", (12, 14))], splits=(0, 0, 1))
    points = RNG.normal(size=(2, 20, 3)).astype("f4")

    def layer(x, name, norm=None):
        kernel, bias = (torch.tensor(state[f"{name}.{part}"]) for part in ("weight", "bias"))
        x = torch.conv1d(x, kernel, bias) if "conv" in name else x @ kernel.T + bias
        return normed(torch, state, norm, x) if norm else x

    def turned(x, net):
        y = x
        for n in (1, 2, 3):
            y = layer(y, f"{net}.conv{n}", f"{net}.bn{n}").relu()
        y = layer(layer(y.amax(2), f"{net}.fc1", f"{net}.bn4").relu(), f"{net}.fc2", f"{net}.bn5").relu()
        return (x.mT @ (layer(y, f"{net}.fc3").reshape(2, x.shape[1], -1) + torch.eye(x.shape[1]))).mT

    x, features = turned(torch.tensor(points).mT, "stn"), []
    for n in range(1, 6):
        x = layer(turned(x, "fstn") if n == 4 else x, f"conv{n}", f"bn{n}")
        features.append(x := x if n == 5 else x.relu())
    x = torch.cat([torch.cat([x.amax(2), torch.eye(16)[[4, 4]]], 1)[..., None].expand(-1, -1, 20), *features], 1)
    for n in (1, 2, 3):
        x = layer(x, f"convs{n}", f"bns{n}").relu()
    expected = layer(x, "convs4").mT[..., 12:16].log_softmax(-1)

    experiment, model = loaded("partseg", weights=weights, data=data)

    assert experiment.facts["categories"] == [{"name": "Chair", "folder": "03001627", "labels": [12, 13, 14, 15]}]
    found = nnx.jit(lambda model: model(points, np.zeros(2, int)).log_probabilities)(model)
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("sizes", "count", "shapes"),
    [
        (SSG, 1_411_826, {"sa1.mlp_convs.0.weight": (64, 9, 1, 1), "fp1.mlp_bns.2.running_var": (128,)}),
        (MSG, 1_741_822, {"sa2.conv_blocks.1.1.weight": (196, 128, 1, 1), "sa1.bn_blocks.2.1.bias": (96,)}),
    ],
    ids=["ssg", "msg"],
)
def test_pointnet2s_names_and_its_sixteen_category_inputs(tmp_path, sizes, count, shapes):
    state = random_state(lambda: PointNet2(sizes, 6, 1, 50, nnx.Rngs(0)))
    shapes |= {"sa3.mlp_convs.2.weight": (1024, 512, 1, 1), "conv2.weight": (50, 128, 1), "bn1.weight": (128,)}

    assert {name: state[name].shape for name in shapes} == shapes
    assert sum(x.size for name, x in state.items() if name.endswith(("weight", "bias"))) == count
    assert state["fp1.mlp_convs.0.weight"].any((0, 2)).tolist() == [True] + [False] * 15 + [True] * 137
    implied = runner._implied_settings(
        "partseg", runner.Weights(save_tensors(tmp_path / "w.safetensors", state)), training=True
    )
    assert implied == {"model": "pointnet2-ssg" if sizes is SSG else "pointnet2-msg", "normals": True}


def table(**labels):
    return [{"name": name, "folder": name.lower(), "labels": list(own)} for name, own in labels.items()]


@pytest.mark.parametrize(
    ("here", "trained", "count", "expected"),
    [
        (table(Bag=[4, 5], Table=[47, 49]), None, 50, ([1, 15], [4, 5, 47, 49])),
        (table(Bag=[1, 2], Beam=[1]), None, 50, ([1, None], [4, 5, None])),
        (table(Steel=[0, 1]), None, 50, ([0], [0, 1])),
        (table(A=[2, 3], B=[0, 1]), None, 4, ([0, 1], [2, 3, 0, 1])),
        (table(A=[1, 2], B=[1, 2]), None, 4, ([0, 1], [0, 1, 2, 3])),
        (table(A=[0, 1, 2]), None, 2, ([0], [None] * 3)),
        (table(B=[7, 8, 9]), table(A=[0], B=[7, 9]), 3, ([1], [1, None, 2])),
    ],
)
def test_where_categories_and_parts_are_in_a_checkpoint(here, trained, count, expected):
    assert partseg.places(here, trained, count) == expected


def test_another_kind_of_checkpoint_is_explained(tmp_path, capsys):
    flags = ["eval", "--weights", save_tensors(tmp_path / "w.safetensors", random_tensors()), "--data", tmp_path]
    assert "no part-segmentation model" in refusal(capsys, "partseg", *flags)
    assert "need training first" in refusal(capsys, "video", *flags)
    assert "neither a jaxpar run nor an export" in refusal(capsys, "digits", *flags[1:3])
    with pytest.raises(jaxpar.InputError, match="no plain ResNet"):
        tensors = {f"base.{name}": x for name, x in (random_tensors() | {"layer1.0.se.weight": np.ones(1)}).items()}
        loaded("reid", weights=save_tensors(tmp_path / "se.safetensors", tensors), data=tmp_path)
