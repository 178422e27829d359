"""`tf.train.Example`, without TensorFlow."""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxpar.data._shards._extra import require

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


def parse_example(message: bytes, lists: Collection[str]) -> dict[str, Any]:
    """Each feature as an array; or as its only value, unless it is one of `lists`."""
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
        require(f"google.protobuf.{name}", "Reading tf.train.Example")
        for name in ("descriptor_pb2", "descriptor_pool", "message_factory", "message", "text_format")
    )
    pool = pools.DescriptorPool()
    pool.Add(text.Parse(_SCHEMA, descriptors.FileDescriptorProto()))
    return factory.GetMessageClass(pool.FindMessageTypeByName("Example")), message.DecodeError
