"""What `torch.save` writes: a zip archive since PyTorch 1.6, a run of pickles before, and a tar archive at first.

Each holds a pickle that describes tensors as views of storages, and the storages' bytes apart from it.
"""

import struct
import tarfile
import zipfile
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from jaxpar.models._pickles import Refused, Storage, Tensor, explaining, named_tensors, unpickle

_MAGIC = 0x1950A86A20F9469CFC6C
_MOST_GROWTH, _ALWAYS_ALLOWED = 20, 1 << 26  # The memory that a file may take: in its own sizes, plus bytes.
_BIG_ENDIAN = "was written on a big-endian machine. Save it again as safetensors."

Read = Callable[[str], bytes]
"""From a storage's key to its bytes."""


def read_torch_file(path: Path) -> dict[str, np.ndarray]:
    with explaining(path, "PyTorch weights"), path.open("rb") as file:
        start = file.read(512)
        file.seek(0)
        opened = _zip if start.startswith(b"PK") else _tar if start[257:262] == b"ustar" else _pickles
        limit = _MOST_GROWTH * path.stat().st_size + _ALWAYS_ALLOWED
        checkpoint, read = opened(file, limit)
        return _arrays(named_tensors(checkpoint), read, limit)


def _zip(file: IO[bytes], limit: int) -> tuple[Any, Read]:
    archive = zipfile.ZipFile(file)
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if sum(entry.file_size for entry in entries.values()) > limit:
        raise Refused(f"would unpack to more than {_MOST_GROWTH} times its size, which no model does.")
    if len({entry.CRC for entry in entries.values()}) == 1:  # PyTorch can be told to write no checksums.
        for entry in entries.values():
            del entry.CRC
    if "constants.pkl" in entries:
        raise Refused("is a TorchScript program. Save its state_dict() with torch.save.")
    if "data.pkl" not in entries:
        raise Refused("is a zip archive that PyTorch didn't write. If the weights are inside it, unpack it.")
    if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
        raise Refused(_BIG_ENDIAN)
    with archive.open(entries["data.pkl"]) as pickled:
        checkpoint = unpickle(pickled, lambda saved: Storage(saved[2], saved[1], saved[4]))
    return checkpoint, lambda key: archive.read(entries[f"data/{key}"])


def _pickles(file: IO[bytes], limit: int) -> tuple[Any, Read]:
    if unpickle(file) != _MAGIC:
        raise Refused("is a pickle that torch.save didn't write.")
    _, system = unpickle(file), unpickle(file)
    if not system["little_endian"]:
        raise Refused(_BIG_ENDIAN)
    dtypes = {}

    def stored_apart(saved: Any) -> Any:
        if saved[0] == "module":
            return saved[1]
        _, dtype, key, _, size, view = saved
        dtypes[key] = dtype
        return Storage(key, dtype, size, view[1] if view else 0)

    checkpoint = unpickle(file, stored_apart)
    return checkpoint, _counted_storages(file, [(key, dtypes[key]) for key in unpickle(file)])[1]


def _tar(file: IO[bytes], limit: int) -> tuple[Any, Read]:
    with tarfile.open(fileobj=file, mode="r:") as archive:
        starts = {member.name: member.offset_data for member in archive}
    if not {"storages", "tensors", "pickle"} <= set(starts):
        raise Refused("is a tar archive that PyTorch didn't write. If the weights are inside it, unpack it.")
    file.seek(starts["storages"])
    objects, read = _counted_storages(file, (unpickle(file)[::2] for _ in range(unpickle(file))))
    for key, whole, start, _ in unpickle(file):
        objects[key] = objects[whole]._replace(start=start)
    file.seek(starts["tensors"])
    for _ in range(unpickle(file)):
        key, storage, _ = unpickle(file)
        (rank,) = struct.unpack("<B7x", file.read(8))
        *sizes, offset = struct.unpack(f"<{2 * rank + 1}q", file.read(16 * rank + 8))
        objects[key] = Tensor(objects[storage], offset, tuple(sizes[:rank]), tuple(sizes[rank:]))
    file.seek(starts["pickle"])
    return unpickle(file, lambda saved: saved[0] if isinstance(saved, tuple) else objects[int(saved)]), read


def _counted_storages(file: IO[bytes], keys_and_types: Iterable[Any]) -> tuple[dict[Any, Any], Read]:
    """Passes over storages that each start with their number of elements."""
    here, end = file.tell(), file.seek(0, 2)
    file.seek(here)
    storages, places = {}, {}
    for key, dtype in keys_and_types:
        (size,) = struct.unpack("<Q", file.read(8))
        length = size * _dtype(dtype).itemsize
        if file.tell() + length > end:
            raise ValueError("it ends before its last tensor")
        storages[key], places[key] = Storage(key, dtype, size), (file.tell(), length)
        file.seek(length, 1)

    def read(key: str) -> bytes:
        file.seek(places[key][0])
        return file.read(places[key][1])

    return storages, read


def _arrays(tensors: dict[str, Tensor], read: Read, limit: int) -> dict[str, np.ndarray]:
    """Only the storages of these tensors are read. Tied weights share their memory, as they did in PyTorch."""
    content, arrays = cache(lambda key: bytearray(read(key))), {}
    for name, (storage, offset, shape, strides, own_dtype) in tensors.items():
        data, dtype = content(storage.key), _dtype(own_dtype or storage.dtype)
        if len(data) != storage.size * _dtype(storage.dtype).itemsize:
            raise ValueError(f"{name} should have {storage.size} elements stored, but has {len(data)} bytes")
        first = storage.start + offset
        last = first + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if min(first, 0, *shape, *strides) < 0 or (all(shape) and (last + 1) * dtype.itemsize > len(data)):
            raise ValueError(f"{name}, of shape {list(shape)}, reaches outside its {len(data)} bytes")
        steps = [stride * dtype.itemsize for stride in strides]
        view: np.ndarray = np.ndarray(shape, dtype, data, min(first * dtype.itemsize, len(data)), steps)
        limit -= 0 if view.flags.c_contiguous else view.nbytes
        if limit < 0:
            raise ValueError(f"{name}, of shape {list(shape)}, is far larger than the file")
        arrays[name] = np.asarray(view, order="C")
    return arrays


def _dtype(name: Any) -> np.dtype[Any]:
    dtype = np.dtype(getattr(jnp, name))
    if not (jnp.issubdtype(dtype, jnp.number) or dtype.kind == "b"):
        raise ValueError(f"{name} is no type of number")
    return dtype
