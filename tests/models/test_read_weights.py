import argparse
import collections
import io
import json
import os
import pickle
import struct
import tarfile
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import jaxpar
from jaxpar.models import read_weights, write_weights

VALUES = np.arange(12, dtype=np.float32)


def zip_file(path, shape=(3, 4), strides=(4, 1), offset=0, size=12, data=VALUES.tobytes()):  # noqa: B008
    """`{"w": tensor}` as `torch.save` writes it, but spelled out in pickle's text protocol."""

    def numbers(values):
        return "(" + "".join(f"I{value}\n" for value in values) + "t"

    storage = f"(Vstorage\nctorch\nFloatStorage\nV0\nVcuda:0\nI{size}\ntQ"
    tensor = f"ctorch._utils\n_rebuild_tensor_v2\n({storage}I{offset}\n{numbers(shape)}{numbers(strides)}I00\n}}tR"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model/data.pkl", f"(Vw\n{tensor}d.")
        archive.writestr("model/data/0", data)
    return path


def test_views_of_a_storage(tmp_path):
    transposed = read_weights(zip_file(tmp_path / "a.pth", (2, 3), (1, 4), offset=1))["w"]
    assert transposed.tolist() == [[1, 5, 9], [2, 6, 10]]
    assert transposed.flags.c_contiguous and transposed.flags.writeable


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"offset": 1}, "reaches outside"),
        ({"shape": (4, 4)}, "reaches outside"),
        ({"strides": (-4, 1), "offset": 8}, "reaches outside"),
        ({"size": 13}, "should have 13 elements"),
        ({"data": b"\0" * 47}, "has 47 bytes"),
        ({"shape": (2**20, 2**20), "strides": (0, 0)}, "far larger than the file"),
        ({"data": b"\0" * 2**27}, "would unpack to more"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sizes_that_dont_add_up_are_refused(tmp_path, fault, message):
    with pytest.raises(jaxpar.InputError, match=message):
        read_weights(zip_file(tmp_path / "a.pth", **fault))


def test_no_code_is_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "old.pt").write_bytes(pickle.dumps(Trap()))
    with zipfile.ZipFile(tmp_path / "new.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({"state_dict": Trap()}))
    for name in ("old.pt", "new.pt"):
        with pytest.raises(jaxpar.InputError, match=r"asks to run \w+\.mkdir"):
            read_weights(tmp_path / name)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (b"<!DOCTYPE html><title>Sign in</title>", "damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (pickle.dumps({"w": [1.0]}), "torch.save didn't write"),
        (struct.pack("<Q", 60) + b'{"w":{"dtype":"F32","shape":[3],"data_offsets":[0,8]}}'.ljust(68), "damaged"),
    ],
    ids=["empty", "page", "pointer", "pickle", "safetensors"],
)
def test_other_files_are_explained(tmp_path, content, message):
    (tmp_path / "model.bin").write_bytes(content)
    with pytest.raises(jaxpar.InputError, match=message):
        read_weights(tmp_path / "model.bin")


def test_shards_of_both_kinds_and_a_missing_one(tmp_path):
    save_file({"module.b": VALUES.astype(jnp.bfloat16), "module.n": np.array(7)}, tmp_path / "one.safetensors")
    save_file({"module.c": VALUES}, tmp_path / "two.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    places = {"module.b": "one.safetensors", "module.n": "one.safetensors", "module.c": "two.safetensors"}
    index.write_text(json.dumps({"weight_map": places}))
    assert {name: x.dtype.name for name, x in read_weights(tmp_path).items()} == {
        "b": "bfloat16",
        "n": "int64",
        "c": "float32",
    }

    zip_file(tmp_path / "three.bin")
    index.write_text(json.dumps({"weight_map": places | {"w": "three.bin"}}))
    assert list(read_weights(index)) == [*places, "w"]

    for more, message in {"four.bin": "has no four.bin", "three.bin": "lack x", "../three.bin": "no index"}.items():
        index.write_text(json.dumps({"weight_map": places | {"x": more}}))
        with pytest.raises(jaxpar.InputError, match=message):
            read_weights(tmp_path)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def network(torch):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3), torch.nn.Linear(3, 3))
    model.add_module("tied", model[2])
    model.register_buffer("strided", torch.arange(24.0).reshape(4, 6).T[1::2, 1:])
    model.register_buffer("empty", torch.zeros(0, 3))
    model.register_buffer("passing", torch.ones(2), persistent=False)
    for dtype in ("float16", "bfloat16", "float64", "uint8", "bool", "int32"):
        model.register_buffer(f"of_{dtype}", torch.arange(5).to(getattr(torch, dtype)))
    return model.to(memory_format=torch.channels_last)


@pytest.mark.external
@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("as_zip", [True, False])
def test_what_torch_saves(torch, tmp_path, as_zip, protocol):
    model = network(torch)
    expected, optimizer = model.state_dict(), torch.optim.Adam(model.parameters())
    model[2].weight.sum().backward()
    optimizer.step()
    beside = {"optimizer": optimizer.state_dict(), "best": np.float64(1), "rng": np.random.get_state()}
    beside |= {"args": argparse.Namespace(out=tmp_path, device=torch.device("cpu")), "loss": torch.tensor(1.0)}
    wrapped = {f"module._orig_mod.{name}": tensor for name, tensor in expected.items()}
    wrappers = [{key: wrapped, **beside} for key in ("state_dict", "model_state_dict", "model")]
    for checkpoint in (expected, model, model.state_dict(keep_vars=True), {"model": model}, *wrappers):
        torch.save(checkpoint, tmp_path / "a.pth.tar", pickle_protocol=protocol, _use_new_zipfile_serialization=as_zip)
        found = read_weights(tmp_path / "a.pth.tar")
        assert list(found) == list(expected)
        for name, tensor in expected.items():
            assert (f"torch.{found[name].dtype}", found[name].shape) == (str(tensor.dtype), tensor.shape)
            np.testing.assert_array_equal(found[name].astype(float), tensor.double())
        assert np.shares_memory(found["tied.weight"], found["2.weight"])


@pytest.mark.external
def test_a_file_without_checksums(torch, tmp_path):
    with pytest.importorskip("torch.utils.serialization.config").patch("save.compute_crc32", False):
        torch.save({"w": torch.tensor(VALUES)}, tmp_path / "a.pt")
    assert zipfile.ZipFile(tmp_path / "a.pt").testzip() is not None
    np.testing.assert_equal(read_weights(tmp_path / "a.pt"), {"w": VALUES})


@pytest.mark.external
def test_the_tar_format_of_the_first_published_resnets(torch, tmp_path):
    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return "7" if value is VALUES else None

    class OldParameter:
        def __reduce__(self):
            return torch.nn.Parameter, (VALUES,)

    def pickles(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    Pickler(main := io.BytesIO(), 2).dump(collections.OrderedDict(w=VALUES, p=OldParameter()))
    storages = pickles(1, (5, "cpu", torch.FloatStorage)) + struct.pack("<q", 12) + VALUES.tobytes() + pickles([])
    tensors = pickles(1, (7, 5, torch.FloatTensor)) + struct.pack("<6q", 2, 2, 3, 1, 4, 1)
    with tarfile.open(tmp_path / "a.pth", "w", format=tarfile.PAX_FORMAT) as archive:
        for name, content in {"pickle": main.getvalue(), "tensors": tensors, "storages": storages}.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))

    expected = {name: x.tolist() for name, x in torch.load(tmp_path / "a.pth", weights_only=False).items()}
    assert {name: x.tolist() for name, x in read_weights(tmp_path / "a.pth").items()} == expected
    assert expected["p"] == [[1, 5, 9], [2, 6, 10]]


@pytest.mark.external
@pytest.mark.parametrize("as_zip", [True, False])
def test_a_cut_file_is_refused_and_a_changed_byte_raises_nothing_else(torch, tmp_path, as_zip):
    file, rng = tmp_path / "a.pt", np.random.default_rng(0)
    torch.save(network(torch).state_dict(), file, _use_new_zipfile_serialization=as_zip)
    whole, expected = file.read_bytes(), read_weights(file)
    for place in rng.integers(len(whole), size=100):
        file.write_bytes(whole[:place])
        with pytest.raises(jaxpar.InputError):
            read_weights(file)
        file.write_bytes(whole[:place] + bytes([whole[place] ^ rng.integers(1, 256)]) + whole[place + 1 :])
        try:
            found = read_weights(file)
        except jaxpar.InputError:
            continue
        assert not as_zip or all(np.array_equal(found[name], expected[name]) for name in expected)  # It has checksums.


def test_written_weights_keep_their_types_and_may_be_streamed(tmp_path):
    tensors = {"odd": np.ones(3, bool), "half": jnp.arange(3, dtype=jnp.bfloat16), "none": np.zeros((0, 2))}
    tensors |= {"turned": VALUES.reshape(3, 4).T, "count": np.array(7), "swapped": VALUES.astype(">f4")}
    shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype.name) for name, x in tensors.items()}

    write_weights(tmp_path / "a", tensors, metadata={"note": "é"})
    write_weights(tmp_path / "b", shapes, metadata={"note": "é"}, values=reversed(tensors.items()))

    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    with safe_open(tmp_path / "a", "numpy") as file:
        assert file.metadata() == {"note": "é"}
        for name, x in tensors.items():
            assert (file.get_tensor(name).dtype.name, file.get_tensor(name).tolist()) == (x.dtype.name, x.tolist())
    for message, values in {"lack none": [], "doesn't describe": [("count", VALUES)]}.items():
        with pytest.raises(jaxpar.InputError, match=message):
            write_weights(tmp_path / "a", shapes, values=values)
    assert len(list(tmp_path.iterdir())) == 2 and (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
