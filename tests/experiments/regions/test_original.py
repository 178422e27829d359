"""The original's checkpoints in, and exports out, against what its own code gave for a tiny one."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from flax import nnx
from PIL import Image

from experiments.regions.data.records import CHEST_REGIONS
from experiments.regions.experiment import Regions
from experiments.regions.model import standardised
from experiments.regions.settings import RegionsSettings
from experiments.regions.weights.layout import original_tensors
from experiments.shared import runner
from experiments.shared.cli import parse
from experiments.shared.weights import Weights
from tests.experiments.regions import original
from tests.experiments.shared.commands import refusal, run

EXPECTED = json.loads(Path(__file__).with_name("original_outputs.json").read_text())
DECODER = (original.LAYERS, original.WIDTH, original.HEADS)
SIZES = ["--image-size", original.IMAGE_SIZE, "--decoder", *DECODER, "--max-tokens", original.MAX_LENGTH]
QUICK = ["--devices", 1, "--batch-size", 1, "--slots", 2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With the checkpoint, its tokenizer and the image."""
    folder = tmp_path_factory.mktemp("original")
    safetensors.numpy.save_file(original.state_dict(), folder / "rgrg.safetensors")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({p: n for n, p in enumerate(original.PIECES)}, "s"))
    tokenizer.pre_tokenizer, tokenizer.decoder = tokenizers.pre_tokenizers.ByteLevel(), tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    Image.fromarray(original.image()).save(folder / "image.png")
    return folder


def predicted(capsys, data, to, *flags):
    run(capsys, "regions", "predict", "--data", data, "--predictions", to, *QUICK, *flags)
    return json.loads((to / "reports.jsonl").read_text().splitlines()[0])["regions"]


def assert_as_in_the_original(regions):
    assert [(r["name"], r["sentence"] if r["selected"] else None) for r in regions] == [
        (CHEST_REGIONS[r["place"]], r["sentence"]) for r in EXPECTED["regions"]
    ]
    np.testing.assert_allclose([r["box"] for r in regions], [r["box"] for r in EXPECTED["regions"]], atol=0.051)


@pytest.mark.slow
def test_boxes_logits_and_a_drawn_boxs_feature_equal_the_originals(folder):
    weights = Weights(str(folder / "rgrg.safetensors"))
    sizes = {"image_size": original.IMAGE_SIZE, "decoder": DECODER, "max_tokens": original.MAX_LENGTH}
    experiment = Regions(RegionsSettings(**Regions.settings_in(weights, training=False) | sizes), {}, weights)
    experiment.facts = experiment.pretrained_facts()
    model = experiment.initial_model(nnx.Rngs(0))
    model.eval()

    @jax.jit
    def outputs(model, images):
        found = model.detector.detect(images)
        drawn = model.detector.at(images, np.float32([[original.DRAWN_BOX]]), np.ones((1, 1), bool))
        return found.boxes, model.classify(found), drawn.features

    boxes, logits, drawn = jax.device_get(outputs(model, standardised(original.image()[None, ..., None])))

    for region in EXPECTED["regions"]:
        own = [*boxes[0, region["place"]], *(logits[name][0, region["place"]] for name in ("selection", "abnormality"))]
        np.testing.assert_allclose(own, region["box"] + region["logits"], atol=1e-3)
    np.testing.assert_allclose(drawn[0, 0], EXPECTED["drawn feature"], atol=1e-3)


@pytest.mark.slow
def test_an_export_has_the_originals_tensors_and_needs_nothing_else_to_load_back(folder, tmp_path, capsys):
    tensors, old = original.state_dict(), tmp_path / "old/rgrg.safetensors"
    old.parent.mkdir()
    safetensors.numpy.save_file({name.replace("conv.0.0", "conv"): x for name, x in tensors.items()}, old)
    tokenizer = shutil.copytree(folder, tmp_path / "tokenizer")
    run(capsys, "regions", "export", "--weights", old, "--tokenizer", tokenizer, *SIZES, "--to", tmp_path / "export")
    shutil.rmtree(old.parent), shutil.rmtree(tokenizer)

    exported = safetensors.numpy.load_file(tmp_path / "export/model.safetensors")

    assert {k: (x.shape, x.dtype) for k, x in exported.items()} == {k: (x.shape, x.dtype) for k, x in tensors.items()}
    for name, tensor in tensors.items():
        if "wpe" not in name:  # The original uses neither that table nor the background's box.
            used = slice(4, None) if "predictor.bbox_pred" in name else ...
            np.testing.assert_array_equal(exported[name][used], tensor[used], name)
    regions = predicted(capsys, folder / "image.png", tmp_path / "out", "--weights", tmp_path / "export")
    assert_as_in_the_original(regions)


@pytest.mark.slow
def test_training_on_other_regions_keeps_the_heads_of_shared_ones_and_the_decoder(folder, tmp_path):
    regions = [{"name": name, "box": [9, 9, 99, 99], "sentence": "no tube"} for name in ("pacemaker", "left lung")]
    for split in ("train", "test"):
        (tmp_path / f"{split}.jsonl").write_text(json.dumps({"image": str(folder / "image.png"), "regions": regions}))
    flags = ["regions", "--data", tmp_path, "--weights", folder / "rgrg.safetensors", *SIZES]

    experiment = runner._for_training("regions", parse(list(map(str, flags)))[2])

    before, after = original.state_dict(), original_tensors(experiment.initial_model(nnx.Rngs(0)))
    head, lung = "object_detector.roi_heads.box_predictor", 1 + CHEST_REGIONS.index("left lung")
    for layer, rows in (("cls_score", 1), ("bbox_pred", 4)):
        old, new = (each[f"{head}.{layer}.weight"].reshape(-1, rows, original.WIDTH) for each in (before, after))
        assert len(new) == 3
        np.testing.assert_array_equal(new[2], old[lung])
    np.testing.assert_array_equal(after["language_model.wte.weight"], before["language_model.wte.weight"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors, "--tokenizer healx/gpt-2-pubmed-medium"),
        (lambda tensors: {k.partition(".")[2]: x for k, x in tensors.items() if "object_" in k}, "only a detector"),
        (lambda tensors: {k: x for k, x in tensors.items() if "language" not in k}, "lacks language_model"),
    ],
)
def test_what_a_checkpoint_lacks_is_named(folder, tmp_path, capsys, change, message):
    safetensors.numpy.save_file(change(original.state_dict()), tmp_path / "a.safetensors")
    flags = ["--data", folder / "image.png", "--weights", tmp_path / "a.safetensors", "--predictions", tmp_path]

    assert message in refusal(capsys, "regions", "predict", *flags, *SIZES)
