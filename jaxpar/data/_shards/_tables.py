"""Formats whose footer or header says where their records are: Parquet, and arrays of tokens."""

import functools
import io
import json
import math
import re
import zlib
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxpar._errors import InputError, import_extra
from jaxpar.data._native import NEVER_SKIPPED
from jaxpar.data._shards._file import File
from jaxpar.data._shards._format import Block, Contents, Format, Records, block_bytes, sampled_checksum

_USUAL_LENGTH = 1024
_JSON = "extension<arrow.json>"
_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}  # By the number that opens a header of 256 int32 values.


class Parquet(Format):
    """A block is a row group, of which only the chosen columns are read."""

    def scan(self, file: File) -> Contents:
        contents = Contents()
        try:
            metadata, checksum = _footer(file)
            contents.columns = {column.name: _kind(column.type) for column in metadata.schema.to_arrow_schema()}
        except NEVER_SKIPPED:
            raise
        except (ValueError, OSError) as error:
            contents.add_fault(f"it is cut short, damaged or no Parquet file ({error})")
            return contents
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            chunks = [group.column(column) for column in range(group.num_columns)]
            chosen = [c for c in chunks if self.columns is None or c.path_in_schema.split(".")[0] in self.columns]
            # Dictionaries make stored values far smaller than they are in memory.
            size = sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chosen)
            if group.num_rows:
                contents.blocks.append(Block(group.num_rows, size, 0, 0, number))
        contents.checksum = sampled_checksum(file, checksum)
        return contents

    def load(self, file: File, block: Block) -> Records:
        reader = import_extra("pyarrow.parquet", "shards", "Reading Parquet").ParquetFile(
            _Ranges(file), metadata=_footer(file)[0], pre_buffer=False, page_checksum_verification=True
        )
        return _Rows(reader.read_row_group(block.mark, self.columns, use_threads=False))


@functools.lru_cache(maxsize=256)
def _footer(file: File) -> tuple[Any, int]:
    """Returns the metadata and its checksum. Left to itself, pyarrow would fetch the last 64 KiB, needed or not."""
    parquet = import_extra("pyarrow.parquet", "shards", "Reading Parquet")
    tail = file.read(max(file.size - 8, 0), file.size)
    start = file.size - 8 - int.from_bytes(tail[:4], "little")
    if tail[4:] != b"PAR1" or start < 0:
        raise ValueError(f"there is no footer at byte {file.size}")
    footer = file.read(start, file.size - 8)
    content = import_extra("pyarrow", "shards", "Reading Parquet").BufferReader(b"PAR1" + footer + tail)
    return parquet.read_metadata(content), zlib.crc32(footer)


def _kind(arrow_type: Any) -> str:
    """Names a type without its width, in which writers differ. A column of nulls goes with any."""
    text = re.sub(r"large_|fixed_size_|_view|\b(item|element): | not null|\[\d+\]", "", str(arrow_type))
    text = re.sub(r"dictionary<values=(\w+).*?>", r"\1", text)
    return "" if "null" in text else re.sub(r"\b(halffloat|double)\b", "float", re.sub(r"\bu?int\d+", "int", text))


class _Ranges(io.RawIOBase):
    """A `File` as the seekable stream that pyarrow reads."""

    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(self._at, self._file.size if size < 0 else min(self._at + size, self._file.size))
        self._at += len(data)
        return data


class _Rows(Records):
    """Values are those of pyarrow's `to_pylist` with JSON parsed, but are made only for the rows that are read."""

    def __init__(self, table: Any) -> None:
        self._columns = [
            (name, _reader(column)) for name, column in zip(table.column_names, table.columns, strict=True)
        ]

    def __getitem__(self, number: int) -> dict[str, Any]:
        return {name: read(number) for name, read in self._columns}


def _reader(column: Any) -> Callable[[int], Any]:
    kind = _kind(column.type)
    if column.num_chunks == 1 and not column.null_count:
        column = column.chunk(0)
        if kind in ("int", "float"):
            return column.to_numpy(zero_copy_only=False).item
        if kind in ("list<int>", "list<float>") and hasattr(column, "offsets") and not column.values.null_count:
            values, offsets = column.values.to_numpy(zero_copy_only=False), column.offsets.to_numpy()
            return lambda row: values[offsets[row] : offsets[row + 1]].tolist()
    if _JSON in str(column.type):
        return lambda row: _parsed(column[row].as_py(), column.type)
    return lambda row: column[row].as_py()


def _parsed(value: Any, arrow_type: Any) -> Any:
    """Hugging Face's `datasets` gives the type JSON to any part of a record whose form differs between rows."""
    if value is None or str(arrow_type) == _JSON:
        return value and json.loads(value)
    if isinstance(value, dict):
        return {field.name: _parsed(value[field.name], field.type) for field in arrow_type}
    is_list = isinstance(value, list) and hasattr(arrow_type, "value_type")
    return [_parsed(each, arrow_type.value_type) for each in value] if is_list else value


class _Header(NamedTuple):
    size: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class _Tokens(Format):
    """An array, as `.npy` or raw. A record is a row, or a run of tokens if the array is flat."""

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
        return _TokenRows(np.frombuffer(file.read(block.start, block.stop), header.dtype), self._row_shape(header))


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


class _TokenRows(Records):
    def __init__(self, values: np.ndarray, shape: tuple[int, ...]) -> None:
        self._values, self._shape, self._size = values, shape, math.prod(shape)
        # Arithmetic on narrow tokens would wrap around.
        self._dtype = np.int32 if values.dtype.kind in "iu" and values.itemsize == 2 else values.dtype.newbyteorder("=")

    def __getitem__(self, number: int) -> dict[str, Any]:
        row = self._values[number * self._size : (number + 1) * self._size]
        return {"tokens": row.astype(self._dtype).reshape(-1, *self._shape[1:])}
