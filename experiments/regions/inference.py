"""One pass from images to boxes and tokens, on all devices and hosts, that continues after a kill."""

import contextlib
import hashlib
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxpar
from experiments.regions.data.examples import Images
from experiments.regions.model import ReportModel, findings, standardised
from jaxpar.lm import Search

log = logging.getLogger("jaxpar.experiments")


@dataclass(frozen=True)
class Describe:
    """The predict function: detection, selection and search in one compiled step.

    A batch that has boxes of its own needs no detection, and all of them are described.

    Attributes:
        picked: The places of the regions to describe, instead of the selected ones.
    """

    search: Search
    shuffle_features: bool = False
    picked: tuple[int, ...] = ()

    def __call__(self, model: ReportModel, batch: dict[str, jax.Array], ctx: jaxpar.Context) -> dict[str, jax.Array]:
        images, drawn = standardised(batch["image"]), "boxes" in batch
        found = model.detector.at(images, batch["boxes"], batch["present"]) if drawn else model.detector.detect(images)
        said, features = findings(found, model.classify(found)), found.features
        if drawn:
            said["selected"] = found.detected
        elif self.picked:
            said["selected"] = found.detected & np.isin(np.arange(found.detected.shape[1]), self.picked)
        if self.shuffle_features:
            features = ctx.gather(features)[(ctx.index + 1) % jnp.maximum(ctx.gather(ctx.valid).sum(), 1)]
        tokens, lengths = model.writer.write(features, said["selected"] & ctx.valid[:, None], self.search)
        return said | {"tokens": tokens, "lengths": lengths, "size": batch["size"]}


@contextlib.contextmanager
def described(
    trainer: jaxpar.Trainer, images: Images, describe: Describe, folder: Path | None, recipe: object
) -> Iterator[tuple[dict[str, np.ndarray], list[int]]]:
    """Gives what `describe` returns for all images, and the indices of the unreadable ones.

    Finished rows wait below `folder` until the `with` block has ended well, under a name that stands for the weights,
    the images and `recipe`. So the same command finds them again, and no other does.
    """
    progress = folder and jaxpar.cluster.broadcast(_progress_folder(folder, trainer.model, images, recipe))
    if progress is None:
        yield trainer.predict(images, describe), list(trainer.unreadable)
        return
    stored = trainer.predict(images, describe, out=progress)
    yield stored.arrays, stored.skipped
    jaxpar.cluster.barrier()
    if jaxpar.cluster.rank() == 0:
        shutil.rmtree(progress, ignore_errors=True)
        with contextlib.suppress(OSError):
            progress.parent.rmdir()  # Only if it is empty: `eval` leaves nothing behind.


def _progress_folder(folder: Path, model: Any, images: Images, recipe: object) -> Path | None:
    if jaxpar.cluster.rank() != 0:
        return None
    digest = hashlib.sha256(repr(recipe).encode())
    for weight in jax.tree.leaves(nnx.state(model)):
        digest.update(np.ascontiguousarray(weight).data)
    for index, name in enumerate(images.split.names):
        path = images.split.path(index)
        digest.update(ascii((name, path.is_file() and (path.stat().st_size, path.stat().st_mtime_ns))).encode())
    progress = folder / f"unfinished-{digest.hexdigest()[:16]}"
    if progress.is_dir():
        log.info("Continuing from the images already described in %s.", progress)
    try:
        progress.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        log.warning("Can't write to %s (%s), so this can't resume. --predictions moves it.", folder, error.strerror)
        return None
    return progress
