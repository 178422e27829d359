"""Against transformers, and with the COCO photos."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

import jaxpar
from benchmarks import generation
from experiments.regions import from_coco
from experiments.regions.experiment import Regions
from experiments.regions.language.bert_score import BertScore
from experiments.regions.language.search import Search
from experiments.regions.language.writer import Writer
from experiments.regions.settings import RegionsSettings
from experiments.shared.cli import parse
from jaxpar.models import load, load_tokenizer
from tests.experiments.regions.tiny import FLAGS
from tests.experiments.shared.commands import run

pytestmark = pytest.mark.external


@pytest.fixture(scope="module")
def small_gpt2(tmp_path_factory):
    """A random GPT-2 of transformers', and a folder with it and a tokenizer."""
    import tokenizers
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 257, "n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.5)).eval()
    folder, tokenizer = tmp_path_factory.mktemp("gpt2"), tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([], special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    model.save_pretrained(folder)
    return model, folder


@pytest.mark.parametrize("beams", [pytest.param(1, marks=pytest.mark.exhaustive), 4])
def test_distilgpt2_gives_the_tokens_of_transformers_on_20_prompts(beams):
    from benchmarks.peers import generation_transformers

    tokenizer = load_tokenizer(generation.WEIGHTS)
    prompts, full_stop = [tokenizer.encode(text).ids for text in generation.PROMPTS[:60:3]], tokenizer.token_to_id(".")
    theirs = generation_transformers.generator(generation.WEIGHTS, beams=beams, end_token=full_stop, max_tokens=14)
    ours = generation.generator(load(generation.WEIGHTS), Search(full_stop, beams, 14, slots=3))

    expected = theirs(prompts, 20)

    assert len(prompts) == 20 and ours(prompts) == expected
    assert {row[-1] == full_stop for row in expected} == {True, False}  # Some end, and some reach the limit.


def test_pseudo_self_attention_is_one_more_cached_slot_that_takes_no_position(small_gpt2):
    import torch
    from transformers import DynamicCache

    theirs, folder = small_gpt2
    writer, rng = Writer(load(str(folder)), 5, nnx.Rngs(0)), np.random.default_rng(0)
    features, tokens = rng.normal(size=(3, 5)).astype(np.float32), rng.integers(257, size=(3, 6))

    def dense(layer, x):
        return x @ np.asarray(layer.kernel[...]) + np.asarray(layer.bias[...])

    cache, adapted = DynamicCache(), dense(writer.adapter.layers[1], dense(writer.adapter.layers[0], features).clip(0))
    for number, layers in enumerate(zip(writer.keys, writer.values, strict=True)):
        cache.update(*(torch.tensor(dense(layer, adapted)).reshape(3, 2, 1, 4) for layer in layers), number)
    expected = theirs(torch.tensor(tokens), past_key_values=cache, position_ids=torch.arange(6)[None]).logits

    ours = jax.jit(lambda writer: writer.gpt2(tokens, writer.condition(features)))(writer)
    np.testing.assert_allclose(ours, expected.detach(), atol=1e-4)


def test_bert_score_equals_its_definition_on_transformers_states():
    import torch
    from transformers import AutoModel, AutoTokenizer

    name = "distilbert/distilbert-base-uncased"
    sentences = "There is no pleural effusion.", "There is no large pleural effusion.", "Heart size is normal."
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    with torch.no_grad():
        outputs = [model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True) for text in sentences[:2]]
    first, second = (output.hidden_states[5][0] for output in outputs)
    cosines = torch.cosine_similarity(first[:, None], second[None], dim=-1)
    precision, recall = cosines.amax(1)[1:-1].mean(), cosines.amax(0)[1:-1].mean()

    score = BertScore(name)

    assert score(*sentences[:2]) == pytest.approx(float(2 / (1 / precision + 1 / recall)), abs=1e-4)
    assert score(*sentences[:2]) > 0.9 > score(*sentences[1:])


@pytest.mark.exhaustive
def test_it_trains_on_coco_around_a_frozen_gpt2(real_data, small_gpt2, tmp_path, capsys):
    data, out = tmp_path / "coco", tmp_path / "run"
    from_coco.main(str(real_data / "regions/tiny-coco.tar.gz"), data)
    (data / "val.jsonl").rename(data / "test.jsonl")  # Spares compiling a validation.
    flags = ["--data", data, "--out", out, *FLAGS, "--weights", small_gpt2[1], "--steps", 5, "--channels", 3]
    flags += ["--strategy", "pmap", "--devices", 2, "--precision", "bfloat16"]

    metrics = run(capsys, "regions", *flags)
    run(capsys, "regions", "predict", "--out", out, "--devices", 2)

    lines = (tmp_path / "run-predictions/reports.jsonl").read_text().splitlines()
    assert metrics["examples"] == len(lines) == 50 and "iou/toothbrush" in metrics
    assert all(json.loads(line)["synthetic"] for line in lines)
    first = Regions(RegionsSettings(**parse(["regions", *map(str, flags)])[2])).initial_model(nnx.Rngs(0))
    before, after = first.writer, jaxpar.load_weights(first, out).writer
    assert all(map(np.array_equal, jax.tree.leaves(before.gpt2), jax.tree.leaves(after.gpt2)))
    assert not np.array_equal(before.keys[0].kernel[...], after.keys[0].kernel[...])
