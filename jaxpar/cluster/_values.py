"""Host values as bytes. They cross in pieces, and arrays straight from their own memory, so that few copies exist."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath
from typing import Any

import msgpack

from jaxpar._errors import InputError

_TUPLE, _SET, _PATH, _ARRAY, _SCALAR, _BIG_INTEGER = range(6)
_KINDS: dict[int, Callable[..., Any]] = {
    _TUPLE: lambda *items: items,
    _SET: lambda *items: set(items),
    _PATH: Path,
    _BIG_INTEGER: lambda digits: int(digits, 16),
}


def encode(value: Any) -> list[memoryview]:
    """The value's outline, and then the memory of each array in it."""
    arrays: list[memoryview] = []
    packer = msgpack.Packer(
        default=lambda each: _plain(each, arrays), strict_types=True, autoreset=False, unicode_errors="surrogateescape"
    )
    packer.pack(value)
    return [packer.getbuffer(), *arrays]


def decode(parts: Iterable[Any]) -> Any:
    """Arrays take over the memory of their parts."""
    outline, *arrays = parts

    def restored(items: list[Any]) -> Any:
        if not items or not isinstance(items[0], msgpack.ExtType):
            return items
        if (kind := items[0].code) in _KINDS:
            return _KINDS[kind](*items[1:])
        import numpy as np

        _, number, dtype, shape = items
        array = np.ndarray(shape, np.dtype(dtype), arrays[number])
        return array[()] if kind == _SCALAR else array

    return msgpack.unpackb(outline, list_hook=restored, strict_map_key=False, unicode_errors="surrogateescape")


def _plain(value: Any, arrays: list[memoryview]) -> Any:
    """What msgpack lacks becomes a list that starts with a mark of its kind."""

    def marked(kind: int, *items: Any) -> list[Any]:
        return [msgpack.ExtType(kind, b""), *items]

    if hasattr(value, "__array__"):
        import numpy as np

        array = np.asarray(value, order="C")
        if not array.dtype.hasobject and not array.dtype.names:
            dtype = array.dtype.str if array.dtype.isbuiltin != 2 else array.dtype.name  # bfloat16 has only a name.
            arrays.append(array.reshape(-1).view(np.uint8).data)
            return marked(_SCALAR if isinstance(value, np.generic) else _ARRAY, len(arrays) - 1, dtype, [*array.shape])
    if isinstance(value, tuple | set | frozenset):
        return marked(_TUPLE if isinstance(value, tuple) else _SET, *value)
    if isinstance(value, PurePath):
        return marked(_PATH, str(value))
    if isinstance(value, int):
        return marked(_BIG_INTEGER, hex(value))
    plain: Any
    for plain in (dict, list, str, float):
        if isinstance(value, plain):
            return plain(value)
    hint = " For a dataclass, send dataclasses.asdict(value)." if dataclasses.is_dataclass(value) else ""
    raise InputError(
        f"A {type(value).__name__} can't be sent to other hosts. Send numbers, strings, bytes, paths or arrays, "
        f"in lists, tuples, sets or dicts.{hint}"
    )


def exchange_in_pieces(value: Any, exchange: Callable[[Any], list[Any]], piece_bytes: int) -> list[Any]:
    """Every rank's value, by as many calls of `exchange` as the largest needs. A small one takes one."""
    unsent = deque(encode(value))
    sizes, pieces = zip(*exchange([[len(part) for part in unsent], _take(unsent, piece_bytes)]), strict=True)
    received = [[bytearray(size) for size in each] for each in sizes]
    unfilled = [deque(memoryview(part) for part in parts) for parts in received]
    while True:
        for rooms, piece in zip(unfilled, pieces, strict=True):
            for data in piece:
                _advance(rooms, len(data))[:] = data
        if not any(unfilled):
            return [decode(received.pop(0)) for _ in sizes]
        pieces = tuple(exchange(_take(unsent, piece_bytes)))


def _take(parts: deque[memoryview], room: int) -> list[bytes]:
    piece = []
    while parts and room:
        piece.append(bytes(_advance(parts, room)))
        room -= len(piece[-1])
    return piece


def _advance(parts: deque[memoryview], size: int) -> memoryview:
    """Takes up to `size` bytes off the first part."""
    first = parts.popleft()
    if len(first) > size:
        parts.appendleft(first[size:])
    return first[:size]
