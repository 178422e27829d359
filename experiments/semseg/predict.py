"""Predicted masks and overlays, at each image's own size."""

import colorsys
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

import jaxpar
from experiments.semseg.views import Size, for_prediction, resize_labels
from experiments.shared.images import read_image
from experiments.shared.text_files import write_csv

IMAGE_SHARE = 0.6
_WRITERS = 4
# Black for label 0, then hues a golden angle apart, at three brightnesses.
PALETTE = bytes(
    round(255 * channel)
    for label in range(256)
    for channel in colorsys.hsv_to_rgb(0.382 * (label - 1) % 1, 0.85, (0.6, 1.0, 0.8)[label % 3] * (label > 0))
)


def write_masks(
    trainer: jaxpar.Trainer,
    images: list[Path],
    names: Sequence[str],
    size: Size,
    classes: Mapping[int, str],
    folder: Path,
    *,
    shared: bool = True,
) -> dict[str, int]:
    """Writes `predicted/NAME.png`, `overlays/NAME.jpg` and `legend.csv`. `classes` has a label for each output.

    `shared` says whether all processes see `folder`.
    """
    writes = jaxpar.cluster.rank() == 0
    with ExitStack() as stack:
        # The network's answers wait on disk, so that memory doesn't grow with the number of images.
        waits = writes and shared
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=folder)) if waits else None
        found = trainer.predict(for_prediction(images, size), _likeliest, out=jaxpar.cluster.broadcast(scratch))
        jaxpar.cluster.barrier()  # Every process has opened them.
        answers, skipped = (found.arrays, set(found.skipped)) if shared else (found, set(trainer.unreadable))
        labels, stems = np.array(list(classes), np.uint8), _stems(names)

        def write(row: int) -> None:
            _write_pictures(read_image(images[row]), labels[answers[row]], folder, stems[row])

        if writes:
            rows = {stem: row for row, stem in enumerate(stems) if row not in skipped}  # A list may repeat an image.
            with ThreadPoolExecutor(_WRITERS) as threads:
                list(threads.map(write, rows.values()))
            legend = [(label, name, "#" + PALETTE[3 * label : 3 * label + 3].hex()) for label, name in classes.items()]
            write_csv(folder / "legend.csv", ("label", "class", "colour"), legend)
    return {"examples": len(images) - len(skipped), "skipped": len(skipped)}


def _likeliest(model: Any, batch: dict[str, jax.Array]) -> jax.Array:
    return model(batch["image"]).argmax(-1).astype(jnp.uint8)


def _stems(names: Sequence[str]) -> list[str]:
    """The names without their endings, unless that would give `a.jpg` and `a.png` the same outputs."""
    stems = {name: str(PurePosixPath(name).with_suffix("")) for name in names}
    taken = Counter(text.lower() for name, stem in stems.items() for text in {name, stem})
    return [stems[name] if taken[stems[name].lower()] == 1 else name for name in names]


def _write_pictures(image: Image.Image, labels: np.ndarray, folder: Path, stem: str) -> None:
    mask = Image.fromarray(resize_labels(labels, (image.height, image.width)))
    mask.putpalette(PALETTE)
    overlay = Image.blend(mask.convert("RGB"), image, IMAGE_SHARE)
    for picture, path in ((mask, folder / f"predicted/{stem}.png"), (overlay, folder / f"overlays/{stem}.jpg")):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            picture.save(path, quality=90)
        except OSError as error:
            raise jaxpar.InputError(f"Can't write {path}: {error.strerror or error}.") from None
