"""The pickles inside PyTorch's files. Nothing that they name is imported or run: they only meet inert stand-ins."""

import collections
import pickle
import re
from collections.abc import Callable, Iterator
from typing import IO, Any, ClassVar, NamedTuple

_STORAGES = {"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"}
_STORAGES |= {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Untyped": "uint8"}
_STORAGES |= {"ComplexFloat": "complex64", "ComplexDouble": "complex128"}
_DTYPE = re.compile(r"torch\.((?:b?float|u?int|complex)\d\w*|bool)")
# What checkpoints hold beside their weights. A call to anything else is refused, though it would run nothing either.
_HARMLESS = re.compile(
    r"(builtins|__builtin__)\.(frozenset|bytes|bytearray|complex|slice|x?range)|_codecs\.encode"
    r"|copy_?reg\._reconstructor|collections\.(Counter|defaultdict|deque)|datetime\.\w+"
    r"|pathlib(\._local)?\.\w*Path|numpy\.(dtype|_?core\.(multiarray|numeric)\.(scalar|_reconstruct|_frombuffer))"
    r"|torch\.(Size|device|nn\.parameter\.Parameter|nn\.backends\.thnn\._get_thnn_function_backend)"
)
_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "weights")
_MOST_ENTRIES = 1_000_000  # A small pickle can hold the same dict at exponentially many places.


class Refused(Exception):
    """The file is whole, but can't be read. The text continues a sentence that starts with the file's name."""


class Storage(NamedTuple):
    """`count` elements of `dtype`. A view of them starts at `start`."""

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
    """Any other object. It keeps what the pickle gives it, in case that is a module or a parameter."""

    origin: ClassVar[str]
    arguments: tuple[Any, ...] = ()
    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any) -> None:  # Only a call comes here: a plain object is made by `__new__` alone.
        if self.origin.startswith("torch._utils._rebuild"):
            raise Refused("holds a sparse, quantised or empty tensor. Save the model's ordinary state_dict().")
        if not _HARMLESS.fullmatch(self.origin):
            raise Refused(
                f"was refused: it asks to run {self.origin}. If you trust it, load it in PyTorch and save only the "
                "model's state_dict()."
            )
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, _: object) -> None:
        pass

    append = extend


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": collections.OrderedDict,
    "__builtin__.set": set,
    "builtins.set": set,
    "torch._utils._rebuild_tensor": Tensor,
    "torch._utils._rebuild_tensor_v2": lambda *arguments: Tensor(*arguments[:4]),
    "torch._utils._rebuild_tensor_v3": lambda *arguments: Tensor._make((*arguments[:4], arguments[6])),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
}


class _Unpickler(pickle._Unpickler):  # The one in C would allocate as much as a damaged memo index says.
    def find_class(self, module: str, name: str) -> Any:
        origin = f"{module}.{name}"
        if function := _FUNCTIONS.get(origin):
            return lambda *arguments: function(*arguments)  # A new one, since a pickle may set attributes on it.
        if module.partition(".")[0] == "torch" and name.endswith("Storage") and name[:-7] in _STORAGES:
            return _STORAGES[name[:-7]]
        if dtype := _DTYPE.fullmatch(origin):
            return dtype[1]
        return type("Inert", (_Inert,), {"origin": origin})


def unpickle(file: IO[bytes], stored_apart: Callable[[Any], Any] | None = None) -> Any:
    """The next pickle in `file`. `stored_apart` resolves its references to what lies outside it."""
    unpickler: Any = _Unpickler(file, errors="replace")
    if stored_apart:
        unpickler.persistent_load = stored_apart
    return unpickler.load()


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
