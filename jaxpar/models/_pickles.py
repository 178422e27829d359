"""Reads pickles and PyTorch's files without importing or running anything that they name.

A pickle only ever meets inert stand-ins. Allowing NumPy's own classes would not be enough, since an array of objects
turns bytes into pointers. So arrays and tensors are built afterwards, from what the stand-ins were given.
"""

import collections
import contextlib
import gzip
import pickle
import re
import struct
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxpar._errors import InputError
from jaxpar.storage import PathLike

_STORAGES = {"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"}
_STORAGES |= {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Untyped": "uint8"}
_STORAGES |= {"ComplexFloat": "complex64", "ComplexDouble": "complex128"}
_DTYPE = re.compile(r"torch\.((?:b?float|u?int|complex)\d\w*|bool)")
# What checkpoints hold beside their weights. A call to anything else is refused, though it would run nothing either.
_HARMLESS = re.compile(
    r"builtins\.(frozenset|bytearray|complex|slice|x?range)|copy_?reg\._reconstructor|collections\.(Counter|deque)"
    r"|datetime\.\w+|pathlib(\._local)?\.\w*Path|numpy\.(dtype|core\.\w+\.(scalar|_reconstruct|_frombuffer))"
    r"|torch\.(Size|device|nn\.parameter\.Parameter|nn\.backends\.thnn\._get_thnn_function_backend)"
)
_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "weights")
_MOST_ENTRIES = 1_000_000  # A small pickle can hold the same dict at exponentially many places.
_MAGIC = 0x1950A86A20F9469CFC6C
_MOST_GROWTH, _ALWAYS_ALLOWED = 20, 1 << 26  # The memory that a file may take: in its own sizes, plus bytes.
_BIG_ENDIAN = "was written on a big-endian machine. Save it again as safetensors."

Read = Callable[[str], bytes]  # From a storage's key to its bytes.


class Refused(Exception):
    """The file is whole, but can't be read. The text continues a sentence that starts with the file's name."""


class Storage(NamedTuple):
    """A run of `size` elements that PyTorch keeps outside the pickle. A view of them begins at `start`."""

    key: str
    dtype: str
    size: int
    start: int = 0


class Tensor(NamedTuple):
    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str | None = None  # If it isn't the storage's.


class _Inert(dict[Any, Any]):
    """Stands in for any other object. It keeps what it is given, in case that is an array or a module."""

    origin: ClassVar[str]
    arguments: tuple[Any, ...] = ()
    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any) -> None:  # Only a call comes here: a plain object is made by `__new__` alone.
        if self.origin.startswith("torch._utils._rebuild"):
            raise Refused("holds a sparse, quantised or empty tensor. Save the model's ordinary state_dict().")
        if not _HARMLESS.fullmatch(self.origin):
            raise Refused(
                f"was refused: it asks to run {self.origin}. If you trust it, load it yourself, and save only its "
                "arrays or the model's state_dict()."
            )
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, _: object) -> None:
        pass

    append = extend


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": lambda *_: {},
    "builtins.set": set,
    "builtins.bytes": lambda: b"",  # This and the next are how Python 3 writes bytes in the old protocols.
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "torch._utils._rebuild_tensor": Tensor,
    "torch._utils._rebuild_tensor_v2": lambda *arguments: Tensor(*arguments[:4]),
    "torch._utils._rebuild_tensor_v3": lambda *arguments: Tensor._make((*arguments[:4], arguments[6])),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
}


class _Unpickler(pickle._Unpickler):  # The one in C would allocate as much as a damaged memo index says.
    def find_class(self, module: str, name: str) -> Any:
        origin = f"{module.replace('numpy._core', 'numpy.core').replace('__builtin__', 'builtins')}.{name}"
        if function := _FUNCTIONS.get(origin):
            return lambda *arguments: function(*arguments)  # A new one, since a pickle may set attributes on it.
        if module.partition(".")[0] == "torch" and name.endswith("Storage") and name[:-7] in _STORAGES:
            return _STORAGES[name[:-7]]
        if dtype := _DTYPE.fullmatch(origin):
            return dtype[1]
        return type("Inert", (_Inert,), {"origin": origin})


def unpickle(file: IO[bytes], stored_apart: Callable[[Any], Any] | None = None) -> Any:
    """The next pickle in `file`. `stored_apart` resolves its references to what lies outside it."""
    unpickler: Any = _Unpickler(file, encoding="latin1")
    if stored_apart:
        unpickler.persistent_load = stored_apart
    return unpickler.load()


@contextlib.contextmanager
def explaining(path: PathLike, expected: str) -> Iterator[None]:
    """Turns whatever goes wrong in reading the file into an error that names it."""
    try:
        yield
    except Refused as error:
        raise InputError(f"{path} {error}") from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
    except Exception as error:  # A damaged pickle or archive can raise nearly anything.
        cause = str(error)[:200] or type(error).__name__
        raise InputError(f"{path} is damaged, or holds no {expected} ({cause}). Download it again.") from None


def read_pickle(path: PathLike) -> Any:
    """Reads a pickle of plain values and numeric NumPy arrays, and runs no code in it. Anything else is refused.

    A file whose name ends in `.gz` is unpacked. Python 2's strings arrive as `str`, decoded as Latin-1.
    """
    path = Path(path).expanduser()
    with explaining(path, "pickle"), gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        return _plain(unpickle(file))  # type: ignore[arg-type]


def _plain(value: Any) -> Any:
    if isinstance(value, _Inert):
        return _array(value)
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    return type(value)(map(_plain, value)) if type(value) in (list, tuple, set) else value


def _array(stand_in: _Inert) -> Any:
    match stand_in.origin.removeprefix("numpy.core."), stand_in.state or stand_in.arguments:
        case "multiarray._reconstruct", (*_, shape, kind, is_fortran, data):
            order = "F" if is_fortran else "C"
        case "multiarray.scalar", (kind, data):
            shape, order = (), "C"
        case "numeric._frombuffer", (data, kind, shape, order):
            pass
        case _:
            raise Refused(f"was refused: it holds a {stand_in.origin}, but data may hold only plain values and arrays.")
    dtype = np.dtype(str(kind.arguments[0])).newbyteorder(kind.state[1])
    if dtype.kind not in "biuf":
        raise Refused(f"was refused: it holds an array of {dtype}, but only arrays of numbers are read.")
    data = data.encode("latin1") if isinstance(data, str) else data
    return np.frombuffer(data, dtype).reshape(shape, order="F" if order == "F" else "C")[()]


def _named_tensors(checkpoint: Any) -> dict[str, Tensor]:
    """The model's tensors. With no usual wrapper around them, all tensors, under the keys that lead to them."""
    allowance = iter(range(_MOST_ENTRIES))

    def below(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
        if next(allowance, None) is None:
            raise Refused(f"holds more than {_MOST_ENTRIES:,} entries, which no model has.")
        if tensor := _tensor(value):
            yield name.removesuffix("."), tensor
        for key, item in _children(value):
            yield from below(item, f"{name}{key}.")

    while isinstance(checkpoint, dict):
        inner = (checkpoint[key] for key in _WRAPPERS if key in checkpoint and not _tensor(checkpoint[key]))
        wrapped = next((value for value in inner if any(below(value, ""))), None)
        if wrapped is None:
            break
        checkpoint = wrapped
    return {name: tensor for name, tensor in below(checkpoint, "") if name}


def _tensor(value: Any) -> Tensor | None:
    if isinstance(value, _Inert) and value.origin.endswith((".Parameter", ".Variable")):  # Before PyTorch 1.0.
        value = (value.arguments or value.state)[0]
    return value if isinstance(value, Tensor) else None


def _children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, _Inert) and isinstance(state := value.state, dict) and "_modules" in state:
        passing = state.get("_non_persistent_buffers_set", ())
        buffers = {name: buffer for name, buffer in state["_buffers"].items() if name not in passing}
        value = {**state["_parameters"], **buffers, **state["_modules"]}
    return [(key, item) for key, item in value.items() if isinstance(key, str)] if isinstance(value, dict) else []


def read_torch_file(path: Path) -> dict[str, np.ndarray]:
    """Reads a zip archive, which PyTorch writes since 1.6, the run of pickles before that, or the first tar format.

    Each holds a pickle that describes tensors as views of storages, and the storages' bytes apart from it.
    """
    with path.open("rb") as file:
        start = file.read(512)
        file.seek(0)
        limit = _MOST_GROWTH * path.stat().st_size + _ALWAYS_ALLOWED
        if start.startswith(b"PK"):
            checkpoint, read = _zip(file, limit)
        else:
            checkpoint, read = _tar(file) if start[257:262] == b"ustar" else _pickles(file)
        return _arrays(_named_tensors(checkpoint), read, limit)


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


def _pickles(file: IO[bytes]) -> tuple[Any, Read]:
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


def _tar(file: IO[bytes]) -> tuple[Any, Read]:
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
