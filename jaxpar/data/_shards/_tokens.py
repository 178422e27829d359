"""Arrays of tokens, as `.npy` or raw. A record is a row, or a run of tokens if the array is flat."""

import functools
import io
import math
from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np

from jaxpar._errors import InputError
from jaxpar.data._shards._file import File
from jaxpar.data._shards._format import Block, Contents, Format, Records, block_bytes, sampled_checksum

_USUAL_LENGTH = 1024
_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}  # By the number that opens a header of 256 int32 values.


class _Header(NamedTuple):
    size: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class _Tokens(Format):
    @abstractmethod
    def header(self, file: File) -> _Header: ...

    def _row_shape(self, header: _Header) -> tuple[int, ...]:
        return header.shape[1:] or (self.length or _USUAL_LENGTH,)

    def scan(self, file: File) -> Contents:
        contents = Contents(checksum=sampled_checksum(file))
        try:
            header = self.header(file)
        except InputError:
            raise
        except ValueError as error:
            contents.add_fault(f"its header is cut short or damaged ({error})")
            return contents
        row = math.prod(self._row_shape(header)) * header.dtype.itemsize
        promised = header.size + math.prod(header.shape) * header.dtype.itemsize
        end = min(promised, file.size)
        if self.length or promised > file.size:
            end -= (end - header.size) % max(row, 1)
        step = max(block_bytes(file) // max(row, 1), 1) * row
        for start in range(header.size, end, step or 1):
            stop = min(start + step, end)
            contents.blocks.append(Block(-(-(stop - start) // row), stop - start, start, stop))
        if promised > file.size:
            contents.add_fault(f"the file is cut short at byte {file.size} of {promised}")
        contents.columns = {"tokens": "float" if header.dtype.kind == "f" else "int"}
        return contents

    def load(self, file: File, block: Block) -> Records:
        header = self.header(file)
        return _Rows(np.frombuffer(file.read(block.start, block.stop), header.dtype), self._row_shape(header))


class Npy(_Tokens):
    def header(self, file: File) -> _Header:
        header = _npy_header(file)
        if self.length and len(header.shape) > 1:
            raise InputError(f"it has rows already, in the shape {header.shape}. Leave out length=")
        return header


@functools.lru_cache(maxsize=256)
def _npy_header(file: File) -> _Header:
    stream, npy = io.BytesIO(file.read(0, min(file.size, 1024))), np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, by_column, dtype = read(stream)
    if dtype.kind not in "biuf" or not shape or (by_column and len(shape) > 1):
        raise InputError(
            f"it holds {dtype} values of shape {shape}{' in Fortran order' if by_column else ''}. "
            "Save an array of numbers in C order"
        )
    return _Header(stream.tell(), dtype, shape)


class Raw(_Tokens):
    def header(self, file: File) -> _Header:
        head = file.read(0, min(file.size, 1024))
        if len(head) == 1024 and (dtype := _LLM_C_TYPES.get(int.from_bytes(head[:4], "little"))):
            return _Header(1024, np.dtype(dtype), (int.from_bytes(head[8:12], "little"),))
        halves = np.frombuffer(head, "<u2", len(head) // 2)
        if self.dtype is None and len(halves) >= 32 and halves[1::2].max() < 4 <= halves[::2].max():
            raise InputError("its tokens seem wider than the usual uint16. Pass dtype=, such as 'uint32'")
        given = np.dtype(self.dtype or "<u2")
        return _Header(0, given, (-(-file.size // given.itemsize),))


class _Rows(Records):
    def __init__(self, values: np.ndarray, shape: tuple[int, ...]) -> None:
        self._values, self._shape, self._size = values, shape, math.prod(shape)
        # Arithmetic on narrow tokens would wrap around.
        self._dtype = np.int32 if values.dtype.kind in "iu" and values.itemsize == 2 else values.dtype.newbyteorder("=")

    def __getitem__(self, number: int) -> dict[str, Any]:
        row = self._values[number * self._size : (number + 1) * self._size]
        return {"tokens": row.astype(self._dtype).reshape(-1, *self._shape[1:])}
