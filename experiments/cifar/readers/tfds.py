"""A prepared tensorflow-datasets set, read from disk without TensorFlow and without the network."""

import os
import threading
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds
from PIL import Image
from tensorflow_datasets.core import read_only_builder
from tensorflow_datasets.core.utils import gcs_utils
from tensorflow_datasets.proto import tf_example_pb2

import jaxpar
from experiments.cifar.readers.split import Split, Splits
from experiments.shared.images import read_image
from experiments.shared.splits import SPLIT_NAMES, report_splits


def find(name: str) -> Splits:
    """Looks in `$TFDS_DATA_DIR`, by default `~/tensorflow_datasets`. `name` may be `NAME[/CONFIG][:VERSION]`."""
    builder = _prepared_builder(name)
    features = builder.info.features
    image_key = _feature_key(features, tfds.features.Image, "image", name)
    label_key = _feature_key(features, tfds.features.ClassLabel, "label", name)
    own_names = {split: own for split, names in SPLIT_NAMES.items() for own in names if own in builder.info.splits}
    if not own_names:
        raise jaxpar.InputError(f"tfds:{name} has no train, validation or test split: {list(builder.info.splits)}.")
    origins = {split: f"tfds:{name} ({own})" for split, own in own_names.items()}
    others = [own for own in builder.info.splits if own not in own_names.values()]
    report_splits(Path(builder.data_dir), origins | ({"left out": others} if others else {}), are_lists=True)
    return {
        split: partial(_read_split, builder, own, image_key, label_key, origins[split])
        for split, own in own_names.items()
    }


def _prepared_builder(name: str) -> Any:
    # TFDS has no public switch for Google Cloud Storage, and `tfds.builder` also looks online for community sets.
    gcs_utils._is_gcs_disabled = True
    location = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    if "://" in location:
        raise jaxpar.InputError(f"TFDS_DATA_DIR must be a local folder, not {location}. Copy the data set to one.")
    folder = Path(location).expanduser()
    prepare = (
        f"`tfds build {name} --file_format=array_record --data_dir={folder}` "
        "(that command needs TensorFlow; training doesn't)"
    )
    try:
        builder = read_only_builder.builder_from_files(name, data_dir=folder)
    except tfds.core.DatasetNotFoundError:
        raise jaxpar.InputError(f"tfds:{name} is not prepared in {folder}. Prepare it with {prepare}.") from None
    except (ValueError, OSError) as error:
        raise jaxpar.InputError(f"Can't open tfds:{name}: {str(error).strip().splitlines()[0]}") from None
    if tfds.core.FileFormat.ARRAY_RECORD not in builder.info.available_file_formats():
        raise jaxpar.InputError(
            f"{builder.data_dir} is not in the ArrayRecord format. Move it away and prepare it again with {prepare}."
        )
    return builder


def _feature_key(features: Any, kind: type, usual: str, name: str) -> str:
    keys = [key for key, feature in features.items() if isinstance(feature, kind)]
    if usual not in keys and len(keys) != 1:
        raise jaxpar.InputError(f"tfds:{name} is not an image classification set: it has {', '.join(features.keys())}.")
    return usual if usual in keys else keys[0]


def _read_split(builder: Any, split: str, image_key: str, label_key: str, origin: str) -> Split:
    # Left undecoded, so that images take the same road as image files.
    records = builder.as_data_source(
        split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES, file_format="array_record"
    )
    classes = list(builder.info.features[label_key].names)
    lock = threading.Lock()  # The source opens its files on first use, which threads must not race to do.

    def record(row: int) -> Any:
        try:
            with lock:
                return tf_example_pb2.Example.FromString(records[row]).features.feature
        except (OSError, RuntimeError, IndexError) as error:
            raise jaxpar.InputError(f"Can't read example {row} of {origin}: {error}") from None

    def read(row: int) -> tuple[Image.Image, int]:
        fields = record(row)
        image = read_image(fields[image_key].bytes_list.value[0], f"example {row} of {origin}")
        return image, fields[label_key].int64_list.value[0]

    def superclasses() -> list[int] | None:
        if "coarse_label" not in builder.info.features:
            return None
        found = {}
        for fields in map(record, range(len(records))):
            found[fields[label_key].int64_list.value[0]] = fields["coarse_label"].int64_list.value[0]
            if len(found) == len(classes):
                return [found[label] for label in range(len(classes))]
        raise jaxpar.InputError(f"{origin} has no example of some classes, so their superclasses are unknown.")

    names = [str(row) for row in range(len(records))]
    return Split(origin=origin, names=names, classes=classes, read=read, superclasses=superclasses)
