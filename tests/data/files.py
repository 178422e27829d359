"""Each format, written by its own library, and a trainer that shows what it is fed."""

import gzip
import itertools
import json

import numpy as np
import optax
import pytest

import jaxpar


def records(start, stop):
    return [
        {"id": n, "text": f"é {n} " + "x" * (n % 50), "tokens": [n + 1] * (1 + n * 7 % 23)} for n in range(start, stop)
    ]


def write_parquet(path, rows, group=16, **options):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = arrow.Table.from_pylist(rows or records(0, 1)).slice(0, len(rows))
    parquet.write_table(table, path, row_group_size=group, **options)


def write_jsonl(path, rows):
    content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
    if path.suffix == ".zst":
        content = pytest.importorskip("pyarrow").compress(content, "zstd", asbytes=True)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def write_tar(path, rows, **options):
    with path.open("wb") as file, pytest.importorskip("webdataset").TarWriter(file, **options) as writer:
        for row in rows:
            writer.write({"__key__": f"d.1/{row['id']}", "cls": row["id"], "txt": row["text"], "a.json": row["tokens"]})


def _features(row):
    return {"id": (row["id"], "int"), "text": (row["text"].encode(), "byte"), "tokens": (row["tokens"], "int")}


def write_tfrecord(path, rows):
    writer = pytest.importorskip("tfrecord").TFRecordWriter(str(path))
    for row in rows:
        writer.write(_features(row))
    writer.close()


def write_array_record(path, rows, options="group_size:1"):
    """A row that is bytes is stored as it is."""
    writer = pytest.importorskip("array_record.python.array_record_module").ArrayRecordWriter(str(path), options)
    for row in rows:
        is_raw = isinstance(row, bytes)
        writer.write(
            row if is_raw else pytest.importorskip("tfrecord").TFRecordWriter.serialize_tf_example(_features(row))
        )
    writer.close()


WRITERS = {
    "parquet": write_parquet,
    "jsonl": write_jsonl,
    "jsonl.gz": write_jsonl,
    "tar": write_tar,
    "tfrecord": write_tfrecord,
    "array_record": write_array_record,
}
# Their writers import PyTorch if it is there, which takes seconds.
FORMATS = [
    pytest.param(name, marks=() if name in ("parquet", "jsonl", "jsonl.gz") else pytest.mark.external)
    for name in WRITERS
]


def write_shards(folder, suffix, counts, first=0):
    folder.mkdir(parents=True, exist_ok=True)
    ends = np.cumsum([first, *counts]).tolist()
    for number in range(len(counts)):
        WRITERS[suffix](folder / f"part-{number:02}.{suffix}", records(ends[number], ends[number + 1]))
    return folder


def plain(record):
    """A record of any format, in the form in which it was written."""
    if "cls" in record:
        return {"id": int(record["cls"]), "text": record["txt"].decode(), "tokens": json.loads(record["a.json"])}
    text = record["text"].decode() if isinstance(record["text"], bytes) else record["text"]
    return {"id": record["id"], "text": text, "tokens": list(record["tokens"])}


def ids_of(source):
    return jaxpar.data.map(source, lambda record, _: {"id": np.int32(plain(record)["id"])})


def trainer(field="id", loss=None, **options):
    """Its weight depends on every row of every step, and on the order of both."""

    def usual(model, batch):
        values = batch[field].reshape(len(batch[field]), -1)
        return (model["w"] - (values % 7).mean(1)) ** 2, {"total": jaxpar.metrics.Sum(values.sum(1))}

    options = {"batch_size": 8, "devices": 1, "quiet": True} | options
    return jaxpar.Trainer({"w": np.float32(0)}, optax.sgd(0.01), loss or usual, **options)


def first_steps(data, count, field="id", **options):
    return steps_of(itertools.islice(trainer(**options).batches(data), count), field)


def steps_of(batches, field="id"):
    return [np.asarray(batch[field])[np.asarray(batch.valid)].tolist() for batch in batches]
