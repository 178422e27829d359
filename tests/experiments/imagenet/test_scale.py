import json
import os

import pytest
from PIL import Image

from tests.experiments.shared.commands import python

PROGRAM = """
import itertools, json, sys, time
import numpy as np, optax, psutil
import jaxpar
from experiments.imagenet.experiment import Imagenet
from experiments.imagenet.settings import ImagenetSettings

megabytes = lambda: psutil.Process().memory_info().rss / 1e6
trainer = jaxpar.Trainer({"w": np.zeros(1, "f4")}, optax.identity(), lambda *_: 0, batch_size=64, workers=2)
before, start = megabytes(), time.perf_counter()
data = Imagenet(ImagenetSettings(data=sys.argv[1], image_size=32)).train_data()
batches = trainer.batches(data)
next(batches)
found = {"files": len(data), "seconds": time.perf_counter() - start, "start-up MB": megabytes() - before}
warm, late = ([sum(1 for _ in itertools.islice(batches, count)), megabytes()][1] for count in (20, 200))
print(json.dumps(found | {"growth MB": late - warm}))
"""


@pytest.mark.exhaustive
def test_imagenets_number_of_files_starts_in_seconds_and_memory_stays_flat(tmp_path):
    (tmp_path / "val").mkdir()
    for label in range(1000):
        folder = tmp_path / f"train/n{label:08d}"
        folder.mkdir(parents=True)
        first = str(folder / "first.JPEG")
        Image.new("RGB", (40, 30)).save(first)
        for number in range(1299):
            os.link(first, f"{folder}/{folder.name}_{number}.JPEG")

    done = python("-c", PROGRAM, tmp_path)

    assert done.returncode == 0, done.stderr
    print(found := json.loads(done.stdout))
    assert found["files"] == 1_300_000 and found["seconds"] < 20
    assert found["start-up MB"] < 100 and found["growth MB"] < 15
