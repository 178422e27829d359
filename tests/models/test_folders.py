import json
import shutil

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jaxpar
from jaxpar import models
from tests.conftest import ROOT
from tests.experiments.shared.commands import python
from tests.experiments.shared.resnets import random_tensors, save_tensors
from tests.experiments.text.files import distilbert


def without_counters(tensors):
    return {name: tensor for name, tensor in tensors.items() if tensor.ndim}


def test_a_saved_model_has_its_tensors_classes_and_tokenizer_even_if_the_source_is_gone(tmp_path):
    source = distilbert(tmp_path / "source", ["nein", "já"], pad_token_id=0)
    model, tensors = models.load(source), load_file(source / "model.safetensors")
    shutil.rmtree(source)

    models.save(model, tmp_path / "saved")

    np.testing.assert_equal(load_file(tmp_path / "saved/model.safetensors"), tensors)
    assert json.loads((tmp_path / "saved/config.json").read_text())["pad_token_id"] == 0
    again = models.load(tmp_path / "saved")
    assert (again.config, again.classes) == (model.config, ("nein", "já"))
    assert models.load_tokenizer(tmp_path / "saved").encode("good").ids == [2, 5, 3]
    assert len({file.stat().st_mode for file in (tmp_path / "saved").iterdir()}) == 1


@pytest.mark.parametrize(("classes", "kept"), [(None, True), (2, True), (["a", "b"], True), (["b", "a"], False)])
def test_a_head_is_kept_only_for_its_own_classes(tmp_path, classes, kept):
    stored = load_file(distilbert(tmp_path, ["a", "b"]) / "model.safetensors")["classifier.weight"]
    assert np.array_equal(models.load(tmp_path, classes=classes).head.kernel[...].T, stored) == kept


def test_a_resnet_goes_from_one_layout_to_the_other(tmp_path):
    model = models.load(random_tensors("timm"))
    model.preprocessing = model.preprocessing._replace(size=400, crop_fraction=0.9)

    models.save(model, tmp_path, layout="transformers")

    expected = without_counters(random_tensors("hf"))
    np.testing.assert_equal(without_counters(load_file(tmp_path / "model.safetensors")), expected)
    assert models.load(tmp_path).preprocessing == model.preprocessing


def test_misuse_is_explained_and_a_run_is_not_written_over(tmp_path):
    model = models.load(save_tensors(tmp_path / "w.safetensors", random_tensors()))
    bert = models.load(distilbert(tmp_path / "bert"))
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.json").write_text('{"format_version": 1}')
    for message, call in {
        "config.json would be lost": lambda: models.save(model, tmp_path / "run"),
        "load_weights": lambda: models.load(tmp_path / "run"),
        "not a Linear": lambda: models.save(model.head, tmp_path / "new"),
        "width of 64": lambda: models.save(model, tmp_path / "new", layout="timm"),
        "Can't write": lambda: models.save(model, tmp_path / "w.safetensors"),
        "is a roberta model": lambda: models.load(distilbert(tmp_path / "other", model_type="roberta")),
        "count or a list": lambda: models.load(tmp_path / "bert", classes="cat"),
        "reads at most 24": lambda: bert(np.zeros((1, 25), int)),
        "no revisions": lambda: models.load(tmp_path / "bert", revision="v1"),
    }.items():
        with pytest.raises(jaxpar.InputError, match=message):
            call()
    assert not (tmp_path / "new").exists()


def test_lora_is_merged():
    ones, x = nnx.initializers.ones, np.ones((1, 3), np.float32)
    plain = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    beside = nnx.LoRA(3, 1, 2, base_module=plain, b_initializer=ones, rngs=nnx.Rngs(0))
    within = nnx.LoRALinear(3, 2, lora_rank=1, b_initializer=ones, rngs=nnx.Rngs(0))
    for layer in (beside, within):
        tensors = models.to_torch({"fc": layer})
        np.testing.assert_allclose(x @ tensors["fc.weight"].T + tensors["fc.bias"], layer(x), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [pytest.param("new", marks=pytest.mark.exhaustive), "loaded"])
def test_a_trainer_builds_them_into_shards(tmp_path, caplog, kind):
    def build():
        if kind == "loaded":
            return models.load(distilbert(tmp_path), classes=3)
        return models.ResNetClassifier(models.ResNet((2, (1, 1, 1, 1)), width=8, rngs=nnx.Rngs(0)), 3, nnx.Rngs(1))

    with caplog.at_level("INFO", "jaxpar"):
        trainer = jaxpar.Trainer(build, optax.sgd(1), lambda m, b: 0, batch_size=2, devices=2, strategy="fsdp")

    assert "built whole" not in caplog.text
    for name, tensor in models.to_torch(build()).items():
        np.testing.assert_allclose(models.to_torch(trainer.model)[name], tensor, atol=1e-6)
    assert kind == "loaded" or not all(x.is_fully_replicated for x in jax.tree.leaves(trainer.state.weights))


SIZES = {"vocab_size": 30, "hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3}
RESNET = {"embedding_size": 4, "hidden_sizes": [16, 32, 64, 128], "depths": [1, 2, 1, 1]}


@pytest.mark.external
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("BertModel", SIZES | {"intermediate_size": 8}),
        ("BertForSequenceClassification", SIZES | {"intermediate_size": 8, "num_labels": 1}),
        ("DistilBertModel", SIZES | {"hidden_dim": 8}),
        ("GPT2LMHeadModel", SIZES | {"eos_token_id": 2, "bos_token_id": 1}),
        ("ResNetForImageClassification", RESNET),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_from_transformers_shards_and_back(tmp_path, kind, config):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    theirs = getattr(transformers, kind)(getattr(transformers, kind).config_class(**config)).eval()
    for weight in theirs.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="8KB")
    rng = np.random.default_rng(0)
    if "ResNet" in kind:
        x = rng.normal(size=(2, 20, 20, 3)).astype(np.float32)
        ours, inputs = [x], [torch.tensor(x).permute(0, 3, 1, 2)]
    else:
        ours = [rng.integers(30, size=(2, 5)), np.array([[1] * 5, [1, 1, 1, 0, 0]])][: 1 if "GPT" in kind else 2]
        inputs = [torch.tensor(x) for x in ours]

    model = models.load(tmp_path / "theirs")
    models.save(model, tmp_path / "ours")

    back, report = type(theirs).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert (tmp_path / "theirs/model.safetensors.index.json").exists() and not any(report.values())
    expected = theirs(*inputs)[0].detach()
    np.testing.assert_allclose(jax.jit(lambda model: model(*ours))(model), expected, atol=1e-4)
    np.testing.assert_array_equal(back(*inputs)[0].detach(), expected)


@pytest.mark.external
@pytest.mark.slow
def test_the_example_is_short_and_transformers_runs_what_it_saves(tmp_path):
    script = ROOT / "examples/fine_tune.py"
    done = python(script, tmp_path)
    assert done.returncode == 0 and len(script.read_text().splitlines()) < 20, done.stderr
    classify = pytest.importorskip("transformers").pipeline("text-classification", str(tmp_path))
    assert [row["label"] for row in classify(["A terrible film.", "The film was wonderful."])] == ["bad", "good"]
