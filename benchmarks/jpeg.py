"""`imagenet`'s training pipeline, from JPEG files to the device, against PyTorch's `DataLoader` with Pillow."""

import io
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
from PIL import Image
from sklearn.datasets import load_sample_images

import jaxpar
from benchmarks.peers import image_folder_torch
from benchmarks.timing import Comparison, interleave
from experiments.imagenet.experiment import Imagenet
from experiments.imagenet.settings import ImagenetSettings

FILES, CLASSES, BATCH_SIZE = 1536, 4, 64
SIZES = ((500, 375), (500, 333), (375, 500), (500, 375))  # ImageNet's commonest.


def photos() -> list[bytes]:
    """Parts of scikit-learn's two photographs, at a quality that gives about ImageNet's 110 kB a file."""
    rng = np.random.default_rng(0)
    originals = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    contents = []
    for photo in originals:
        for size in SIZES * 4:
            left, top = rng.integers(60, size=2).tolist()
            content = io.BytesIO()
            photo.resize(size, box=(left, top, left + 580, top + 367)).save(content, "JPEG", quality=96, subsampling=0)
            contents.append(content.getvalue())
    return contents


def write_photos(root: Path) -> None:
    contents = photos()
    for number in range(FILES):
        folder = root / f"class{number % CLASSES}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.JPEG").write_bytes(contents[number % len(contents)])


def run(rounds: int) -> list[Comparison]:
    jaxpar.init()
    with tempfile.TemporaryDirectory() as folder:
        write_photos(Path(folder, "train"))
        Path(folder, "val").mkdir()  # With a validation split, no training file is held out.
        experiment = Imagenet(ImagenetSettings(data=folder))
        data, workers = experiment.train_data(), experiment.default_workers()
        no_model = {"weight": np.zeros(1, np.float32)}
        trainer = jaxpar.Trainer(
            no_model, optax.identity(), experiment.loss, batch_size=BATCH_SIZE, devices=1, workers=workers, quiet=True
        )
        peer = image_folder_torch.loader(Path(folder, "train"), experiment.settings.image_size, BATCH_SIZE, workers)

        def with_jaxpar() -> int:
            return sum(len(jax.block_until_ready(batch.data["image"])) for batch in trainer.batches(data))

        def with_pytorch() -> int:
            return sum(len(images) for images, _ in peer)

        runs = {"jaxpar": with_jaxpar, "DataLoader": with_pytorch}
        return [interleave(f"JPEG pipeline, {workers} workers", runs, rounds=rounds, target=1.3, unit="images/s")]
