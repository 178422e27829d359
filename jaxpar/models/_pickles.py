"""Reads pickles without importing or running anything that they name: they only ever meet inert stand-ins.

Allowing NumPy's own classes would not be enough, since an `ndarray` of objects turns bytes into pointers. So arrays and
tensors are built afterwards, from what the stand-ins were given.
"""

import collections
import contextlib
import gzip
import pickle
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple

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


def named_tensors(checkpoint: Any) -> dict[str, Tensor]:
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
