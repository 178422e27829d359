"""Messages between processes. They are data only, never pickles, since anyone who reaches the port can send one."""

import dataclasses
import struct
from pathlib import Path, PurePath
from typing import Any

import msgpack

from jaxpar._errors import InputError

HEADER = struct.Struct("!I")
_TUPLE, _SET, _PATH, _ARRAY, _SCALAR, _BIG_INTEGER = range(6)


def frame(message: dict[str, Any]) -> bytes:
    body = encode(message)
    return HEADER.pack(len(body)) + body


def encode(value: Any) -> bytes:
    return msgpack.packb(value, default=_extension, strict_types=True, unicode_errors="surrogateescape")


def decode(data: bytes) -> Any:
    return msgpack.unpackb(data, ext_hook=_from_extension, strict_map_key=False, unicode_errors="surrogateescape")


def _extension(value: Any) -> Any:
    if hasattr(value, "__array__"):
        import numpy as np

        array = np.asarray(value)
        if not array.dtype.hasobject and not array.dtype.names:
            dtype = array.dtype.str if array.dtype.isbuiltin != 2 else array.dtype.name  # bfloat16 has only a name.
            content = encode([dtype, list(array.shape), array.tobytes()])
            return msgpack.ExtType(_SCALAR if isinstance(value, np.generic) else _ARRAY, content)
    if isinstance(value, tuple | set | frozenset):
        return msgpack.ExtType(_TUPLE if isinstance(value, tuple) else _SET, encode(list(value)))
    if isinstance(value, PurePath):
        return msgpack.ExtType(_PATH, encode(str(value)))
    if isinstance(value, int):
        return msgpack.ExtType(_BIG_INTEGER, encode(hex(value)))
    plain: Any
    for plain in (dict, list, str, float):
        if isinstance(value, plain):
            return plain(value)
    hint = " For a dataclass, send dataclasses.asdict(value)." if dataclasses.is_dataclass(value) else ""
    raise InputError(
        f"A {type(value).__name__} can't be sent to other hosts. Send numbers, strings, bytes, paths or arrays, "
        f"in lists, tuples, sets or dicts.{hint}"
    )


def _from_extension(code: int, data: bytes) -> Any:
    content = decode(data)
    if code in (_ARRAY, _SCALAR):
        import numpy as np

        dtype, shape, raw = content
        array = np.frombuffer(raw, np.dtype(dtype)).reshape(shape).copy()
        return array[()] if code == _SCALAR else array
    return int(content, 16) if code == _BIG_INTEGER else {_TUPLE: tuple, _SET: set, _PATH: Path}[code](content)
