"""TFRecord and ArrayRecord, and the `tf.train.Example`s that they hold, read without TensorFlow."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from typing import IO, Any

import numpy as np

from jaxpar._errors import import_extra
from jaxpar.data._shards._file import File, Scanner
from jaxpar.data._shards._format import SAMPLED_RECORDS, Block, Contents, Format, Records, block_bytes, sampled_checksum
from jaxpar.data._shards._framed import CUT_SHORT, Frame, Framed

_MOST_SEARCHED = 1 << 22  # How many bytes are searched for the next TFRecord after a damaged one.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Integers" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type { name: "Feature" oneof_decl { name: "kind" }
    field { name: "object" number: 1 type_name: "Bytes" oneof_index: 0 }
    field { name: "float32" number: 2 type_name: "Floats" oneof_index: 0 }
    field { name: "int64" number: 3 type_name: "Integers" oneof_index: 0 } }
message_type { name: "Entry"
    field { name: "name" number: 1 type: TYPE_STRING } field { name: "feature" number: 2 type_name: "Feature" } }
message_type { name: "Features" field { name: "entries" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" }
    field { name: "sequences" number: 2 type: TYPE_BYTES } }
"""


def _parse_example(message: bytes, lists: Collection[str]) -> dict[str, Any]:
    """Returns each feature as an array, or as its only value, unless it is one of `lists`."""
    example_type, decode_error = _types()
    try:
        example = example_type.FromString(message)
    except decode_error:
        example = None
    if example is None or example.sequences or (message and not example.HasField("features")):
        raise ValueError("it isn't a tf.train.Example")
    record = {}
    for entry in example.features.entries:
        dtype = entry.feature.WhichOneof("kind") or "int64"
        values = np.array(getattr(entry.feature, dtype).value[:], dtype)
        record[entry.name] = values[0] if len(values) == 1 and entry.name not in lists else values
    return record


@functools.cache
def _types() -> tuple[Any, type[Exception]]:
    descriptors, pools, factory, message, text = (
        import_extra(f"google.protobuf.{name}", "shards", "Reading tf.train.Example")
        for name in ("descriptor_pb2", "descriptor_pool", "message_factory", "message", "text_format")
    )
    pool = pools.DescriptorPool()
    pool.Add(text.Parse(_SCHEMA, descriptors.FileDescriptorProto()))
    return factory.GetMessageClass(pool.FindMessageTypeByName("Example")), message.DecodeError


class TfRecord(Framed):
    """Each record is its length, that length's checksum, a `tf.train.Example`, and its checksum."""

    def frames(self, stream: IO[bytes], block: Block | None) -> Iterator[Frame]:
        at, crc = block.start if block else 0, _crc32c()
        while header := stream.read(12):
            if len(header) == 12 and _masked(crc(header[:8])) != header[8:]:
                yield Frame(at, at, fault="a record's length is damaged")
                lost = at
                while _masked(crc(header[:8])) != header[8:]:
                    header, at = header[1:] + stream.read(1), at + 1
                    if len(header) < 12:
                        return
                    if at - lost > _MOST_SEARCHED:
                        yield Frame(at, at, fault="no further record is found, and the rest of the file is left out")
                        return
            size = int.from_bytes(header[:8], "little") + 4
            if len(header) < 12 or len(body := stream.read(size)) < size:
                yield Frame(at, at, fault=CUT_SHORT)
                return
            yield Frame(at, at + 12 + size, body)
            at += 12 + size

    def decode(self, raw: bytes) -> dict[str, Any]:
        if _masked(_crc32c()(message := raw[:-4])) != raw[-4:]:
            raise ValueError("its checksum is wrong")
        return _parse_example(message, self.lists)


def _crc32c() -> Callable[[bytes], int]:
    return import_extra("google_crc32c", "shards", "Reading TFRecord").value


def _masked(crc: int) -> bytes:
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


class ArrayRecord(Format):
    """Its library reads only by path, so a remote file is one block, which is downloaded whole.

    A block's `mark` says whether the file holds `tf.train.Example`s. Other records come as `{"record": bytes}`.
    """

    def scan(self, file: File) -> Contents:
        contents, _ = Contents(), _types()  # A missing extra must not pass for records of another kind.
        try:
            with _reader(file) as reader:
                count = reader.num_records()
                samples = _read(reader, 0, min(count, SAMPLED_RECORDS))
        except RuntimeError as error:
            contents.add_fault(f"it is cut short, damaged or no ArrayRecord file ({error})")
            return contents
        with contextlib.suppress(ValueError):
            contents.note_columns(_parse_example(sample, ()) for sample in samples if sample is not None)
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
    library = import_extra("array_record.python.array_record_module", "shards", "Reading ArrayRecord")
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
    """Reads a range of records. A damaged one is found by halving the range, and comes as None."""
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
        return _parse_example(message, self._lists) if self._are_examples else {"record": message}
