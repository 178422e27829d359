import io
import tarfile

import numpy as np
import pytest

import jaxpar
from experiments.imagenet.experiment import Imagenet
from experiments.imagenet.settings import ImagenetSettings
from tests.data.files import write_parquet
from tests.experiments.cifar.files import write_folders
from tests.experiments.shared.commands import refusal
from tests.experiments.shared.resnets import TINY

pytestmark = pytest.mark.usefixtures("shallow")


@pytest.fixture
def data(tmp_path):
    """The same images as class folders, as tar shards and as Parquet."""
    for kind in ("tar", "parquet"):
        (tmp_path / kind).mkdir()
    for split, count in (("train", 8), ("val", 2)):
        write_folders(tmp_path / "folders" / split, {"blue": (0, 0, 128), "red": (255, 0, 0)}, count)
        for label, folder in enumerate(sorted((tmp_path / "folders" / split).iterdir())):
            images = [path.read_bytes() for path in sorted(folder.iterdir())]
            rows = [{"image": {"bytes": image, "path": None}, "label": label} for image in images]
            write_parquet(tmp_path / "parquet" / f"{split}-{label}.parquet", rows)
            with tarfile.open(tmp_path / "tar" / f"{split}-{label}.tar", "w") as archive:
                for number, image in enumerate(images):
                    for ending, content in (("png", image), ("cls", b"%d" % label)):
                        member = tarfile.TarInfo(f"{number}.{ending}")
                        member.size = len(content)
                        archive.addfile(member, io.BytesIO(content))
    return tmp_path


def test_shards_give_the_examples_of_class_folders(data):
    def examples(kind):
        experiment = Imagenet(ImagenetSettings(data=str(data / kind), image_size=8))
        assert len(experiment.facts["classes"]) == 2
        return [*experiment.train_data(), *experiment.val_data()]

    for kind in ("tar", "parquet"):
        np.testing.assert_equal(examples(kind), examples("folders"))


def test_scores_on_the_training_shards_do_not_pass_for_test_metrics(data, capsys):
    assert "Give --val-data" in refusal(capsys, "imagenet", "--data", data / "tar/train-*.tar", *TINY)


def test_globs_give_the_splits_and_a_label_beyond_the_classes_is_refused(data):
    globs = {"data": str(data / "tar/train-*.tar"), "val_data": str(data / "tar/val-{0..1}.tar")}
    experiment = Imagenet(ImagenetSettings(**globs, image_size=8, classes=1))

    assert (len(experiment.train_data()), len(experiment.test_data())) == (16, 4)
    assert [list(example) for example in experiment.shards.unlabelled()] == [["path"]] * 4
    with pytest.raises(jaxpar.InputError, match="Its label is 1, but the model has 1 classes"):
        experiment.test_data()[3]
