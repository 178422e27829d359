"""Data sets of other libraries, with the real packages, against the same examples as arrays."""

import numpy as np
import pytest
import tensorflow_datasets as tfds

import jaxpar
from tests import toy
from tests.experiments.cifar.test_tfds import offline

__all__ = ["offline"]

DATA = toy.make_data(37)


def from_torch(_):
    import torch

    pairs = torch.utils.data.TensorDataset(torch.tensor(DATA["x"]), torch.tensor(DATA["label"]))
    whole = torch.utils.data.ConcatDataset([torch.utils.data.Subset(pairs, rows) for rows in (range(9), range(9, 37))])
    return jaxpar.data.map(whole, lambda pair, rng: dict(zip(DATA, pair, strict=True)))


def from_hugging_face(_):
    import datasets

    return datasets.Dataset.from_dict({**DATA, "note": ["text is left out"] * 37})


def from_grain(_):
    import grain

    return grain.MapDataset.range(37).map(lambda row: {name: column[row] for name, column in DATA.items()})


class Points(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {"x": tfds.features.Tensor(shape=(6,), dtype=np.float32), "label": np.int32}
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _split_generators(self, _):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        yield from enumerate(toy.as_list(DATA))


def from_tfds(folder):
    builder = Points(data_dir=folder, file_format="array_record")
    builder.download_and_prepare()
    return builder.as_data_source("train")


@pytest.mark.parametrize(
    "make",
    [from_tfds, *(pytest.param(x, marks=pytest.mark.external) for x in (from_torch, from_hugging_face, from_grain))],
)
def test_it_trains_evaluates_and_predicts_like_arrays(make, tmp_path):
    def results(data, **options):
        trainer = toy.make_trainer(devices=3, **options)
        history = trainer.fit(data, epochs=2, val=data)
        return history, toy.weights(trainer.model), trainer.predict(data, toy.logits_of)

    toy.assert_close(results(make(tmp_path), workers=2), results(DATA))


@pytest.mark.external
def test_a_pytorch_loader_is_refused_with_the_fix():
    import torch

    with pytest.raises(jaxpar.InputError, match="Pass the data set itself"):
        toy.make_trainer().fit(torch.utils.data.DataLoader(from_torch(None)), epochs=1)
