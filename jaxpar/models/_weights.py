"""Reads a model's weights as NumPy arrays from whichever files hold them, and writes them as safetensors."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from jaxpar._errors import InputError, shorten
from jaxpar.models._source import WEIGHT_SUFFIXES, Source, read_json
from jaxpar.models._torch_files import read_torch_file
from jaxpar.storage import Location, PathLike

_TYPES = {"bool": "BOOL", "bfloat16": "BF16", "complex64": "C64", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
_TYPES |= {f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("float", "int", "uint") for bits in (8, 16, 32, 64)}
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_WRAPPED = re.compile(r"(module\.|_orig_mod\.)*")  # By DistributedDataParallel and by torch.compile.


def read_weights(path: PathLike) -> dict[str, np.ndarray]:
    """A dict of NumPy arrays with the names, shapes and types that PyTorch gave them. No code in the file is run.

    A checkpoint's wrapper, such as `state_dict` or `model_state_dict`, and the prefix `module.` are taken off.

    Args:
        path: A safetensors file or one from `torch.save`, the index of a sharded model, a folder, or a hub name.
    """
    return weights_of(Source(path))


def weights_of(source: Source) -> dict[str, np.ndarray]:
    file = _weights_file(source)
    arrays = _shards(source, file) if file.suffix == ".json" else _read(file)
    if not arrays:
        raise InputError(f"{file} holds no named tensors. Save the model's state_dict().")
    prefix = min((match[0] for name in arrays if (match := _WRAPPED.match(name))), key=len)
    is_common = all(name.startswith(prefix) for name in arrays)
    return {name.removeprefix(prefix * is_common): array for name, array in arrays.items()}


def _weights_file(source: Source) -> Path:
    if source.path and not source.path.is_dir():
        return source.path
    if usual := next(filter(None, map(source.find, WEIGHT_FILES)), None):
        return usual
    others = sorted(file for file in source.path.iterdir() if file.suffix in WEIGHT_SUFFIXES) if source.path else []
    if len(others) == 1 and not re.search(r"-\d+-of-\d+", others[0].name):
        return others[0]
    advice = f"Name one of {shorten(file.name for file in others)}." if others else "Name the file of its weights."
    raise source.lacks("model.safetensors or pytorch_model.bin", advice)


def _shards(source: Source, index: Path) -> dict[str, np.ndarray]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(n, str) and n == Path(n).name for n in places.values()):
        raise InputError(f"{index} is no index of shards, whose weight_map names a file beside it for each tensor.")
    arrays: dict[str, np.ndarray] = {}
    for name in dict.fromkeys(places.values()):
        file = source.find(name)
        if file is None:
            raise source.lacks(f"{name}, which its index lists", "Download it again.")
        arrays |= {key: array for key, array in _read(file).items() if places.get(key, name) == name}
    if missing := [key for key in places if key not in arrays]:
        raise InputError(
            f"The shards of {source} lack {shorten(missing, 3)}, which its index lists. Download it again."
        )
    return arrays


def _read(file: Path) -> dict[str, np.ndarray]:
    try:
        with file.open("rb") as opened:
            start = opened.read(16)
    except OSError as error:
        raise InputError(f"Can't read {file}: {error.strerror}.") from None
    if start.startswith(b"version https:"):
        raise InputError(f"{file} is only Git LFS's pointer to the weights. Run: git lfs pull")
    if start[7:9] != b"\0{":  # Safetensors start with the length of a JSON object.
        return read_torch_file(file)
    try:
        with safetensors.safe_open(file, "numpy") as tensors:
            return {name: tensors.get_tensor(name) for name in tensors.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:  # The last two for a type NumPy lacks.
        raise InputError(f"{file} is damaged, or has a type that can't be read ({error}). Download it again.") from None


def write_weights(
    file: PathLike,
    tensors: Mapping[str, Any],
    *,
    metadata: Mapping[str, str] | None = None,
    values: Iterable[tuple[str, Any]] | None = None,
) -> None:
    """Writes a safetensors file, on a disk or in a bucket. It replaces an earlier one only once it is whole.

    Args:
        tensors: NumPy or JAX arrays by name. Each keeps its type, bfloat16 too.
        metadata: Texts for the file's header. transformers expects `{"format": "pt"}`.
        values: For weights that don't fit in memory together: yields each name with its array, in any order. `tensors`
            then gives only the shapes and types, as `jax.ShapeDtypeStruct` does.
    """
    if not all(isinstance(text, str) for pair in (metadata or {}).items() for text in pair):
        raise InputError(f"The metadata of {file} may hold only strings. Turn other values into JSON.")
    entries, end = {}, 0
    # With the widest types first, each tensor starts at a multiple of its element's size, which PyTorch needs.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        if tensor.dtype.name not in _TYPES:
            raise InputError(f"{name} is {tensor.dtype}, which safetensors can't hold. Cast it, or leave it out.")
        start, end = end, end + math.prod(tensor.shape) * tensor.dtype.itemsize
        entries[name] = {"dtype": _TYPES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": (start, end)}
    header = json.dumps({"__metadata__": dict(metadata or {})} | entries).encode()
    header += b" " * (-len(header) % 8)
    try:
        with Location.of(file).replacing() as draft, draft.open("wb") as opened:
            opened.write(len(header).to_bytes(8, "little") + header)
            for name, value in tensors.items() if values is None else values:
                array, entry = np.asarray(value), entries.pop(name, {})
                if (_TYPES.get(array.dtype.name), array.shape) != (entry.get("dtype"), entry.get("shape")):
                    raise InputError(f"The values for {file} have a {name} that `tensors` doesn't describe.")
                opened.seek(8 + len(header) + entry["data_offsets"][0])
                opened.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view("u1").data)
            if entries:
                raise InputError(f"The values for {file} lack {shorten(entries, 3)}.")
    except OSError as error:
        raise InputError(f"Can't write {file}: {error.strerror or error}.") from None
