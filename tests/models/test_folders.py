import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jaxpar
from jaxpar import models
from jaxpar.storage import Location
from tests.conftest import ROOT
from tests.experiments.shared.commands import python
from tests.experiments.shared.resnets import random_tensors, save_tensors
from tests.experiments.text.files import distilbert
from tests.storage.conftest import stand_in  # noqa: F401
from tests.storage.servers import BUCKET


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
        "id 17 is beyond.*end at 16": lambda: bert(np.array([[2, 17]])),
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


def gpt2(folder, **config):
    shapes = nnx.eval_shape(lambda: models.Gpt2(models.Gpt2Config(9, 0, 4, 1, 4, 2, 16), nnx.Rngs(0)))
    rng = np.random.default_rng(0)
    models.save(jax.tree.map(lambda x: rng.normal(size=x.shape).astype(np.float32), shapes), folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def test_each_tensor_is_used_or_refused(tmp_path):
    file = gpt2(tmp_path) / "model.safetensors"
    tensors, words = load_file(file), load_file(file)["transformer.wte.weight"]
    models.write_weights(file, tensors | {"lm_head.weight": words, "transformer.h.0.attn.bias": np.ones(3, bool)})
    np.testing.assert_equal(models.to_torch(models.load(tmp_path)), tensors)
    for message, more in {
        "lm_head of .* differs": {"lm_head.weight": words + 1},
        "1 unexpected .h.0.mlp.c_fc.lora_A": {"transformer.h.0.mlp.c_fc.lora_A": words},
        "1 quantised .wte.weight": {"transformer.wte.weight": words.astype(np.int8)},
    }.items():
        models.write_weights(file, tensors | more)
        with pytest.raises(jaxpar.InputError, match=message):
            models.load(tmp_path)


def test_stop_tokens_and_chat_templates_are_kept(tmp_path):
    source = gpt2(tmp_path / "source", eos_token_id=[3, 4])
    files = {"generation_config.json": '{"eos_token_id": [3, 5]}', "chat_template.jinja": "{{ é }}"}
    files |= {"additional_chat_templates/tools.jinja": "{{ tools }}", "vocab.json": "{}", "merges.txt": ""}
    for name, text in files.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text, encoding="utf-8")

    models.save(models.load(source), tmp_path / "loaded")
    models.save(models.load(gpt2(tmp_path / "bare", eos_token_id=3)), tmp_path / "given", tokenizer=source)

    for folder in (tmp_path / "loaded", tmp_path / "given"):
        assert {name: (folder / name).read_text("utf-8") for name in files} == files
        assert json.loads((folder / "config.json").read_text())["eos_token_id"] == [3, 4]


def test_another_model_is_replaced_only_if_asked_and_weights_keep_their_type(tmp_path):
    def stored(folder):
        (dtype,) = {x.dtype.name for x in models.read_weights(folder).values()}
        assert json.loads((folder / "config.json").read_text())["dtype"] == dtype
        return dtype

    model = models.load(gpt2(tmp_path / "a"))
    half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), model)
    for _ in range(2):  # The same model is no other.
        models.save(model, tmp_path / "b")
    with pytest.raises(jaxpar.InputError, match=r"holds another model.*overwrite=True"):
        models.save(half, tmp_path / "b")
    assert stored(tmp_path / "b") == "float32"

    models.save(half, tmp_path / "b", overwrite=True)
    widened = models.load(tmp_path / "b")
    models.save(widened, tmp_path / "same")
    models.save(jax.tree.map(lambda x: x + 1e-4, widened), tmp_path / "trained")

    assert [stored(tmp_path / name) for name in ("b", "same", "trained")] == ["bfloat16", "bfloat16", "float32"]


def test_a_model_is_saved_into_a_bucket(stand_in, tmp_path):  # noqa: F811
    model, folder = models.load(distilbert(tmp_path, ["a", "b"])), f"s3://{BUCKET}/models/tiny"
    for target in (folder, folder, tmp_path / "local"):
        models.save(model, target)
    with pytest.raises(jaxpar.InputError, match="holds another model"):
        models.save(models.load(tmp_path, classes=3), folder)
    expected = {file.name: file.read_bytes() for file in (tmp_path / "local").iterdir()}
    assert {name: (Location.of(folder) / name).read() for name in Location.of(folder).names()} == expected


def test_a_decoder_of_150_billion_weights_is_refused_unless_it_is_only_traced(tmp_path):
    config = models.Gpt2Config(50257, 0, 2048, 2, 80_000, 100, 320_000)
    folder = gpt2(tmp_path, n_embd=80_000, n_inner=320_000, n_layer=2)
    for build in (lambda: models.Gpt2(config, nnx.Rngs(0)), lambda: models.load(folder)):
        with pytest.raises(jaxpar.InputError, match=r"weights take 6\d\d GB"):
            build()
    assert nnx.eval_shape(lambda: models.Gpt2(config, nnx.Rngs(0))).words.embedding.shape == (50257, 80_000)


@pytest.mark.slow
def test_a_resnet_is_saved_with_the_size_that_it_was_trained_at(tmp_path):
    def saved_size(model, **options):
        models.save(model, tmp_path, overwrite=True, **options)
        return models.load(tmp_path).preprocessing.size

    def loss(model, images):
        return model(images)[:, 0]

    model = models.load(random_tensors())
    trainer = jaxpar.Trainer(model, optax.sgd(0.1), loss, batch_size=2, devices=1, trainable=["head/*"], quiet=True)
    trainer.fit(list(np.ones((2, 8, 8, 3), np.float32)), steps=1)
    trained, elsewhere = trainer.model, models.load(random_tensors())
    nnx.update(elsewhere, nnx.state(trained))

    assert [saved_size(trained), saved_size(model), saved_size(elsewhere, image_size=12)] == [8, 224, 12]
    jax.eval_shape(lambda x: trained(x), np.ones((1, 16, 16, 3), np.float32))
    for message, unsure in {"hasn't been called": elsewhere, "sides of 8, 16": trained}.items():
        with pytest.raises(jaxpar.InputError, match=f"{message}.*image_size"):
            saved_size(unsure)


@pytest.mark.slow
def test_a_trainer_builds_them_into_shards(tmp_path, caplog):
    def build():
        return models.load(distilbert(tmp_path), classes=3)

    with caplog.at_level("INFO", "jaxpar"):
        trainer = jaxpar.Trainer(build, optax.sgd(1), lambda m, b: 0, batch_size=2, devices=2, strategy="fsdp")

    assert "built whole" not in caplog.text
    for name, tensor in models.to_torch(build()).items():
        np.testing.assert_allclose(models.to_torch(trainer.model)[name], tensor, atol=1e-6)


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
