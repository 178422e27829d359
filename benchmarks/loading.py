"""Shuffled epochs from the data to the device, against the loader that each kind of data is usually read with."""

import random
import re
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import jaxpar
from benchmarks.timing import Comparison, interleave

WORKERS, BATCH_SIZE, LENGTH = 2, 64, 128


def sentences(count: int, seed: int = 0) -> list[str]:
    draw = random.Random(seed)
    words = ["".join(draw.choices("etaoinshrdlucmfw", k=draw.randint(2, 9))) for _ in range(5000)]
    return [" ".join(draw.choices(words, k=draw.randint(40, 200))) for _ in range(count)]


class HashedWords:
    """A tokenizer in plain Python, with the hashes of words and of their letter pairs."""

    def __init__(self, count: int) -> None:
        self._texts = sentences(count)

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: int) -> dict[str, Any]:
        words = re.findall(r"\w+", self._texts[index])[:LENGTH]
        ids = [zlib.crc32(word.encode()) % 30_000 for word in words]
        pairs = [sum(ord(a) * 31 + ord(b) for a, b in zip(word, word[1:], strict=False)) % 1000 for word in words]  # noqa: RUF007
        padding = [0] * (LENGTH - len(words))
        return {
            "ids": np.array(ids + padding, np.int32),
            "pairs": np.array(pairs + padding, np.int32),
            "label": index % 2,
        }


def as_bytes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode()[:LENGTH].ljust(LENGTH), np.uint8)


def epoch_of(data: Callable[[], Any], workers: Any) -> Callable[[], int]:
    """`data` is called for each epoch, so that no block is left in memory from the last."""
    import jax
    import optax

    no_model, options = {"weight": np.zeros(1, np.float32)}, {"devices": 1, "workers": workers, "quiet": True}
    trainer = jaxpar.Trainer(no_model, optax.identity(), lambda *_: 0.0, batch_size=BATCH_SIZE, **options)
    return lambda: sum(len(jax.block_until_ready(jax.tree.leaves(batch.data))[0]) for batch in trainer.batches(data()))


def python_examples(rounds: int) -> Comparison:
    from benchmarks.peers import loaders

    data = HashedWords(100 * BATCH_SIZE)
    peer = loaders.indexed(data, BATCH_SIZE, WORKERS)
    runs = {
        "jaxpar, processes": epoch_of(lambda: data, jaxpar.data.Processes(WORKERS)),
        "DataLoader": lambda: sum(len(batch["ids"]) for batch in peer),
        "jaxpar, threads": epoch_of(lambda: data, WORKERS),
    }
    return interleave(f"Examples in Python, {WORKERS} workers", runs, rounds=rounds, target=1.1)


def jpegs_from_tars(rounds: int, folder: Path) -> Comparison:
    import webdataset

    from benchmarks.jpeg import FILES, photos
    from benchmarks.peers import loaders
    from experiments.imagenet.experiment import Imagenet
    from experiments.imagenet.settings import ImagenetSettings

    contents = photos()
    with webdataset.ShardWriter(str(folder / "train-%d.tar"), maxcount=FILES // 8, verbose=0) as writer:
        for number in range(FILES):
            writer.write({"__key__": str(number), "jpg": contents[number % len(contents)], "cls": number % 4})
    settings = ImagenetSettings(data=str(folder))
    peer = loaders.tars(sorted(map(str, folder.iterdir())), settings.image_size, BATCH_SIZE, WORKERS)
    runs = {
        "jaxpar": epoch_of(Imagenet(settings, {"classes": list("0123")}).train_data, WORKERS),
        "webdataset": lambda: sum(len(images) for images, _ in peer),
    }
    return interleave(f"JPEGs from tar shards, {WORKERS} workers", runs, rounds=rounds, target=1.3, unit="images/s")


def text_from_parquet(rounds: int, folder: Path) -> Comparison:
    import pyarrow
    from pyarrow import parquet

    from benchmarks.peers import loaders

    files = [str(folder / f"{number}.parquet") for number in range(8)]
    for number, file in enumerate(files):
        parquet.write_table(pyarrow.table({"text": sentences(100 * BATCH_SIZE, number)}), file, row_group_size=1000)

    def data() -> Any:
        return jaxpar.data.map(jaxpar.data.shards(files), lambda record, _: {"ids": as_bytes(record["text"])})

    peer = loaders.streamed(files, as_bytes, BATCH_SIZE)
    runs = {"jaxpar": epoch_of(data, None), "datasets, streaming": lambda: sum(map(len, peer()))}
    return interleave("Text from Parquet", runs, rounds=rounds, target=1.5)


def run(rounds: int) -> list[Comparison]:
    jaxpar.init()
    with tempfile.TemporaryDirectory() as tars, tempfile.TemporaryDirectory() as tables:
        return [python_examples(rounds), jpegs_from_tars(rounds, Path(tars)), text_from_parquet(rounds, Path(tables))]
