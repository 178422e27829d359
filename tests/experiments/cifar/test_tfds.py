import io
import socket
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image
from tensorflow_datasets.core.utils import gcs_utils

import jaxpar
from experiments.cifar.readers import find_splits
from tests.experiments.cifar.files import random_images

IMAGES = random_images(3)


class TinyPictures(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(32, 32, 3)),
            "label": tfds.features.ClassLabel(names=["zebra", "ant", "bee"]),
            "coarse_label": tfds.features.ClassLabel(num_classes=2),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, _):
        return {"train": self._generate_examples([0, 1, 2]), "validation": self._generate_examples([1])}

    def _generate_examples(self, labels):
        for label in labels:
            png = io.BytesIO()  # Given pixels, TFDS would need TensorFlow to encode them.
            Image.fromarray(IMAGES[label]).save(png, "PNG")
            yield label, {"image": png.getvalue(), "label": label, "coarse_label": int(label > 0)}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)
    for owner, name in ((socket, "getaddrinfo"), (socket.socket, "connect")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("TFDS went to the network"))


def test_reads_a_prepared_set_without_tensorflow(tmp_path):
    TinyPictures(data_dir=tmp_path, file_format="array_record").download_and_prepare()

    splits = find_splits("tfds:tiny_pictures")
    train = splits["train"]()

    np.testing.assert_equal(
        {label: np.asarray(image) for image, label in map(train.read, range(3))}, dict(enumerate(IMAGES))
    )
    assert (train.classes, train.superclasses()) == (["zebra", "ant", "bee"], [0, 1, 1])
    assert len(splits["val"]().names) == 1
    assert "tensorflow" not in sys.modules


def test_an_unprepared_set_gives_the_command(tmp_path):
    with pytest.raises(jaxpar.InputError, match=f"tfds build mnist --file_format=array_record --data_dir={tmp_path}"):
        find_splits("tfds:mnist")
