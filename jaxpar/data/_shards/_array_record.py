"""ArrayRecord. Its library reads only by path, so a remote file is one block, which is downloaded whole."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

from jaxpar.data._shards._example import parse_example
from jaxpar.data._shards._extra import require
from jaxpar.data._shards._file import File, Scanner
from jaxpar.data._shards._format import (
    SAMPLED_RECORDS,
    Block,
    Contents,
    Format,
    Records,
    block_bytes,
    sampled_checksum,
)


class ArrayRecord(Format):
    """A block's `mark` says whether the file holds `tf.train.Example`s. Other records come as `{"record": bytes}`."""

    def scan(self, file: File) -> Contents:
        contents = Contents()
        try:
            with _reader(file) as reader:
                count = reader.num_records()
                samples = _read(reader, 0, min(count, SAMPLED_RECORDS))
        except RuntimeError as error:
            contents.add_fault(f"it is cut short, damaged or no ArrayRecord file ({error})")
            return contents
        with contextlib.suppress(ValueError):
            contents.note_columns(parse_example(sample, ()) for sample in samples if sample is not None)
        are_examples = bool(contents.columns)
        contents.columns = contents.columns or ({"record": ""} if count else {})
        step = max(count if file.is_remote else count * block_bytes(file) // file.size, 1)
        for start in range(0, count, step):
            stop = min(start + step, count)
            contents.blocks.append(Block(stop - start, file.size * (stop - start) // count, start, stop, are_examples))
        contents.checksum = sampled_checksum(file)
        return contents

    def load(self, file: File, block: Block) -> Records:
        with _reader(file) as reader:
            return _Messages(self, _read(reader, block.start, block.stop), bool(block.mark))


@contextlib.contextmanager
def _reader(file: File) -> Iterator[Any]:
    library = require("array_record.python.array_record_module", "Reading ArrayRecord")
    with tempfile.NamedTemporaryFile() if file.is_remote else file.opened() as local:
        if file.is_remote:
            shutil.copyfileobj(Scanner(file), local)
            local.flush()
        reader = library.ArrayRecordReader(local.name, "readahead_buffer_size:0,max_parallelism:0")
        try:
            if not reader.ok():
                reader.close()  # Raises the cause.
            yield reader
        finally:
            with contextlib.suppress(RuntimeError):
                reader.close()


def _read(reader: Any, start: int, stop: int) -> list[bytes | None]:
    """None for each damaged record, which is found by halving."""
    try:
        return reader.read(start, stop) if start < stop else []
    except RuntimeError:
        middle = (start + stop) // 2
        return [None] if middle == start else _read(reader, start, middle) + _read(reader, middle, stop)


class _Messages(Records):
    def __init__(self, format: Format, messages: list[bytes | None], are_examples: bool) -> None:
        self._lists, self._messages, self._are_examples = format.lists, messages, are_examples

    def __getitem__(self, number: int) -> dict[str, Any]:
        if (message := self._messages[number]) is None:
            raise ValueError("its chunk is damaged")
        return parse_example(message, self._lists) if self._are_examples else {"record": message}
