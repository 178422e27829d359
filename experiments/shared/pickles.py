"""Reads pickles of plain values and NumPy arrays without running anything that they name.

Allowing NumPy's own classes would not be enough: `ndarray` with an object dtype turns bytes into pointers. So the
pickle only ever meets inert stand-ins, and arrays of numbers are built from those afterwards.
"""

import gzip
import pickle
from pathlib import Path
from typing import Any

import numpy as np

import jaxpar


def read_pickle(path: Path) -> Any:
    """The value in a pickle from Python 2 or 3. Python 2's strings arrive as `str`, decoded as Latin-1."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            return _with_arrays(_Unpickler(file, encoding="latin1").load())
    except _Forbidden as error:
        raise jaxpar.InputError(
            f"{path} was refused: it asks for {error}, and data may hold only plain values and numeric arrays."
        ) from None
    except OSError as error:
        raise jaxpar.InputError(f"Can't read {path}: {error.strerror or error}.") from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise jaxpar.InputError(f"{path} is damaged or not a pickle ({error}). Download it again.") from None


class _Forbidden(Exception):
    pass


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.code = code
        self.byte_order: Any = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]

    def build(self) -> np.dtype[Any]:
        dtype = np.dtype(str(self.code))
        if dtype.kind not in "biuf":
            raise _Forbidden(f"an array of {dtype}")
        return dtype.newbyteorder(self.byte_order)


class _Array:
    """Stands in for `_reconstruct`, which makes an empty array for the pickle to fill."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.shape, self.dtype, self.fortran, self.data = state[-4:]

    def build(self) -> Any:
        dtype = self.dtype.build()
        data = self.data.encode("latin1") if isinstance(self.data, str) else self.data
        return np.frombuffer(data, dtype).reshape(self.shape, order="F" if self.fortran else "C")[()]


class _BufferArray(_Array):
    def __init__(self, data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: str) -> None:
        self.shape, self.dtype, self.fortran, self.data = shape, dtype, order == "F", data


class _Scalar(_BufferArray):
    def __init__(self, dtype: _Dtype, data: bytes) -> None:
        super().__init__(data, dtype, (), "C")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_in: Any = {
            "numpy.dtype": _Dtype,
            "numpy.ndarray": _Array,
            "numpy.core.multiarray._reconstruct": _Array,
            "numpy.core.multiarray.scalar": _Scalar,
            "numpy.core.numeric._frombuffer": _BufferArray,
            "collections.defaultdict": lambda *_: {},
            "builtins.float": float,
            "__builtin__.float": float,
            # How Python 3 writes bytes in the old protocols.
            "_codecs.encode": lambda text, _: text.encode("latin1"),
            "__builtin__.bytes": lambda: b"",
        }.get(f"{module.replace('numpy._core', 'numpy.core')}.{name}")
        if stand_in is None:
            raise _Forbidden(f"{module}.{name}")
        # A new function each time: handed the class itself, a pickle could set attributes on it.
        return lambda *arguments: stand_in(*arguments)


def _with_arrays(value: Any) -> Any:
    if isinstance(value, _Array):
        return value.build()
    if isinstance(value, dict):
        return {key: _with_arrays(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_with_arrays, value))
    return value
