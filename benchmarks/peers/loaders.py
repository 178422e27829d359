"""The same examples through PyTorch's `DataLoader`, the `webdataset` package and Hugging Face's streaming."""

import io
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import datasets
import numpy as np
import torch
import webdataset
from PIL import Image

from benchmarks.peers.image_folder_torch import training_view


def _loader(data: Any, batch_size: int | None, workers: int, **options: Any) -> torch.utils.data.DataLoader:
    """The workers live on between epochs. They are spawned, since forking a process that runs JAX can deadlock."""
    return torch.utils.data.DataLoader(
        data, batch_size, num_workers=workers, persistent_workers=True, multiprocessing_context="spawn", **options
    )


def indexed(data: Any, batch_size: int, workers: int) -> torch.utils.data.DataLoader:
    return _loader(data, batch_size, workers, shuffle=True)


def _decoded(size: int, sample: dict[str, Any]) -> tuple[torch.Tensor, int]:
    with Image.open(io.BytesIO(sample["jpg"])) as stored:
        return training_view(stored, size), int(sample["cls"])


def tars(files: list[str], size: int, batch_size: int, workers: int) -> torch.utils.data.DataLoader:
    """Batched in the workers, as its manual advises. Only the crop is made, and nothing is converted to floats."""
    samples = webdataset.WebDataset(files, shardshuffle=len(files)).shuffle(200).map(partial(_decoded, size))
    return _loader(samples.batched(batch_size), None, workers)


def streamed(files: list[str], encode: Callable[[str], np.ndarray], batch_size: int) -> Callable[[], Iterable[Any]]:
    """With its batched map, which is its fastest."""
    stream = datasets.IterableDataset.from_parquet(files, columns=["text"]).shuffle(seed=0)
    rows = stream.map(lambda batch: {"ids": list(map(encode, batch["text"]))}, batched=True, remove_columns="text")
    return lambda: (np.stack(batch["ids"]) for batch in rows.iter(batch_size))
