"""Each experiment's export loads back through `--weights`, and those for transformers load there."""

import csv
import json
import shutil

import numpy as np
import pytest
from flax import nnx
from PIL import Image

import jaxpar
from experiments.reid.generate import write_people
from experiments.shared import runner
from experiments.shared.images import center_crop
from experiments.shared.weights import named_arrays
from jaxpar.__main__ import main as jaxpar_main
from tests.experiments.shared.commands import refusal, run
from tests.experiments.shared.resnets import TINY, random_tensors, save_tensors, shallow  # noqa: F401
from tests.experiments.text.files import distilbert, reviews, write_tsv

pytestmark = pytest.mark.usefixtures("shallow")
BRIEFLY = ["--steps", 2, "--devices", 1, "--batch-size", 4]


def images(root):
    rng = np.random.default_rng(0)
    for number in range(8):
        file = root / ("train", "val")[number // 4] / ("cat", "chien é")[number % 2] / f"{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(5, 7, 3), dtype="u1")).resize((42, 30)).save(file)
    return root


def data_and_flags(name, root):
    if name == "reid":
        write_people(root, 3)
        return root, [*TINY, "--image-size", 16, 8, "--per-identity", 2, "--last-stride", 2]
    if name in ("text", "lm"):
        for split, count in {"train": 8, "dev": 4}.items():
            write_tsv(root / f"{split}.tsv", reviews(count))
        own = ["--weights", distilbert(root.parent / "bert"), "--buckets", 1, "--learning-rate", 0.01]
        return root, own if name == "text" else ["--decoder", 1, 8, 2, "--length", 48]
    return images(root), ["--image-size", 16, *(TINY if name == "imagenet" else ["--width", 2, "--depth", 8])]


def trained(capsys, tmp_path, name, *more):
    data, flags = data_and_flags(name, tmp_path / "data")
    run(capsys, name, "--data", data, "--out", tmp_path / "run", *flags, *BRIEFLY, *more)
    return data, tmp_path / "run"


def assert_same_weights(found, expected):
    found, expected = ({k: x for k, x in named_arrays(model).items() if k != "centers"} for model in (found, expected))
    np.testing.assert_equal(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reid", "cifar"])
def test_a_run_and_both_its_exports_are_weights(capsys, tmp_path, name):
    data, out = trained(capsys, tmp_path, name)
    _, model = runner._from_run(name, {}, out)
    run(capsys, name, "export", "--out", out, "--to", tmp_path / "export")
    assert jaxpar_main(["export", str(out), str(tmp_path / "plain.safetensors")]) == 0
    scoring = ["--devices", 1, "--batch-size", 4]
    expected = run(capsys, name, "eval", "--out", out, *scoring)

    for weights in (out, tmp_path / "plain.safetensors", tmp_path / "export"):
        given = {"weights": str(weights), "data": str(data)}
        assert_same_weights(runner._from_weights(name, given)[1], model)
        assert_same_weights(runner._for_training(name, given).initial_model(nnx.Rngs(1)), model)

    shutil.rmtree(out)
    assert run(capsys, name, "eval", "--weights", weights, "--data", data, *scoring) == pytest.approx(expected)


@pytest.mark.slow
def test_a_stored_reid_run_keeps_its_relu(capsys, tmp_path, caplog):
    data, flags = data_and_flags("reid", tmp_path / "data")
    train = ["reid", "--data", data, "--out", tmp_path / "run", *flags, *BRIEFLY]
    assert not runner._for_training("reid", {"data": str(data)}).facts["stem_relu"]
    expected = run(capsys, *train, "--stem-relu", "True")
    config = json.loads((tmp_path / "run/config.json").read_text())
    del config["metadata"]["facts"]["stem_relu"], config["metadata"]["settings"]["stem_relu"]
    (tmp_path / "run/config.json").write_text(json.dumps(config))

    run(capsys, "reid", "export", "--out", tmp_path / "run", "--to", tmp_path / "m.safetensors")
    assert "has a ReLU in its stem" in caplog.text
    for weights in ("run", "m.safetensors"):
        given = {"weights": str(tmp_path / weights), "data": str(data)}
        assert runner._from_weights("reid", given)[1].backbone.stem_relu
        assert runner._for_training("reid", given).facts["stem_relu"]
    assert run(capsys, *train) == expected


def test_a_pretrained_folder_adds_no_fact_that_stored_runs_lack(tmp_path, monkeypatch):
    data, _ = data_and_flags("text", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    experiment = runner._for_training("text", {"weights": "bert", "data": str(data)})
    assert "pretrained" not in experiment.facts and experiment.origin == str(tmp_path / "bert")


def assert_loads_whole(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.external
def test_transformers_loads_a_text_export(capsys, tmp_path):
    transformers = pytest.importorskip("transformers")
    _, out = trained(capsys, tmp_path, "text")
    run(capsys, "text", "predict", "--out", out, "--devices", 1)
    run(capsys, "text", "export", "--out", out, "--to", tmp_path / "export")
    shutil.rmtree(tmp_path / "bert")

    assert_loads_whole(transformers.AutoModelForSequenceClassification, tmp_path / "export")
    with (tmp_path / "run-predictions/predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    found = transformers.pipeline("text-classification", str(tmp_path / "export"))([row["text"] for row in rows])
    assert [row["label"] for row in found] == [row["class"] for row in rows]
    assert [row["score"] for row in found] == pytest.approx([float(row["probability"]) for row in rows], abs=1e-5)


@pytest.mark.external
def test_transformers_loads_an_lm_export_with_lora_merged(capsys, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    data, first = trained(capsys, tmp_path, "lm")
    flags = ["--data", data, "--weights", first, "--lora", 2, "--learning-rate", 0.3, *BRIEFLY]
    run(capsys, "lm", *flags, "--out", tmp_path / "lora")
    before = runner._from_run("lm", {}, first)[1]
    shutil.rmtree(first)
    run(capsys, "lm", "export", "--out", tmp_path / "lora", "--to", tmp_path / "export")

    text = "Ça va, 世界\t\x7f\xad!"
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")(text).input_ids
    assert ids == list(text.encode())
    found = assert_loads_whole(transformers.AutoModelForCausalLM, tmp_path / "export")(torch.tensor([ids]))[0].detach()
    logits = nnx.jit(lambda model: model(np.array([ids])))
    np.testing.assert_allclose(found, logits(runner._from_run("lm", {}, tmp_path / "lora")[1]), atol=1e-5)
    assert np.abs(found.numpy() - logits(before)).max() > 1e-3
    again = runner._for_training("lm", {"weights": str(tmp_path / "lora"), "data": str(data)})
    np.testing.assert_allclose(found, logits(again.initial_model(nnx.Rngs(0))), atol=1e-5)


@pytest.mark.external
def test_transformers_loads_an_imagenet_export_with_its_preprocessing(capsys, tmp_path):
    transformers = pytest.importorskip("transformers")
    data, out = trained(capsys, tmp_path, "imagenet", "--crop-fraction", 0.8)
    run(capsys, "imagenet", "export", "--out", out, "--to", tmp_path / "export")

    model = assert_loads_whole(transformers.AutoModelForImageClassification, tmp_path / "export")
    image = Image.open(data / "val/cat/4.png")
    inputs = transformers.ConvNextImageProcessorPil.from_pretrained(tmp_path / "export")(image, return_tensors="pt")
    pixels = np.asarray(center_crop(image, 16, share=0.8))[None]
    expected = nnx.jit(lambda model: model(pixels))(runner._from_run("imagenet", {}, out)[1])
    np.testing.assert_allclose(model(**inputs).logits.detach(), expected, atol=1e-4)
    assert model.config.id2label == {0: "cat", 1: "chien é"}


@pytest.mark.external
def test_imagenet_sees_what_the_image_processor_of_its_weights_makes(tmp_path):
    transformers = pytest.importorskip("transformers")
    jaxpar.models.save(jaxpar.models.load(random_tensors("hf", classes=2)), tmp_path / "model")
    (tmp_path / "model/preprocessor_config.json").write_text('{"size": 384, "do_normalize": false, "resample": 2}')
    data = images(tmp_path / "data")

    experiment, model = runner._from_weights("imagenet", {"weights": str(tmp_path / "model"), "data": str(data)})

    processor = transformers.ConvNextImageProcessorPil.from_pretrained(tmp_path / "model")
    inputs = processor(Image.open(data / "val/cat/4.png"), return_tensors="pt")
    expected = transformers.ResNetForImageClassification.from_pretrained(tmp_path / "model")(**inputs).logits.detach()
    model.eval()
    pixels = experiment.test_data()[0]["image"][None]
    np.testing.assert_allclose(nnx.jit(lambda model: model(pixels))(model), expected, atol=1e-4)


def test_export_never_writes_another_format_under_a_name_nor_over_a_file(capsys, tmp_path):
    weights = save_tensors(tmp_path / "w.safetensors", random_tensors())
    export = ["imagenet", "export", "--weights", weights, "--data", tmp_path]
    for name in ("m.onnx", "m.pth"):
        assert jaxpar_main(["export", str(tmp_path / "run"), str(tmp_path / name)]) == 2
        assert "export --out RUN --to PATH" in capsys.readouterr().err
        assert "docs/models.md" in refusal(capsys, *export, "--to", tmp_path / name)
    assert "needs --to" in refusal(capsys, *export)
    assert "only for export" in refusal(capsys, "digits", "--to", "x")
    assert "--overwrite" in refusal(capsys, *export, "--to", tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["w.safetensors"]

    run(capsys, *export, "--to", weights, "--overwrite")
    assert jaxpar.models.load(weights).backbone.width == 4
