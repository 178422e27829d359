"""Against transformers, and with the COCO photos."""

import jax
import numpy as np
import pytest
from flax import nnx

from benchmarks import generation
from experiments.regions import from_coco
from experiments.regions.experiment import Regions
from experiments.regions.language.bert_score import BertScore
from experiments.regions.language.writer import Writer
from experiments.regions.settings import RegionsSettings
from experiments.shared.cli import parse
from jaxpar.lm import Search
from jaxpar.models import load
from tests.experiments.regions.tiny import FLAGS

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


def test_beam_search_gives_the_tokens_of_transformers(small_gpt2):
    from benchmarks.peers import generation_transformers

    folder, prompts = str(small_gpt2[1]), np.random.default_rng(0).integers(1, 257, (20, 3)).tolist()
    endless = generation_transformers.generator(folder, beams=4, end_token=0, max_tokens=8)(prompts, 20)
    end = int(np.bincount(np.concatenate(endless)).argmax())

    expected = generation_transformers.generator(folder, beams=4, end_token=end, max_tokens=8)(prompts, 20)

    assert generation.generator(load(folder), Search((end,), 8, 4, slots=3))(prompts) == expected
    assert {row[-1] == end for row in expected} == {True, False}  # Some end, and some reach the limit.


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


def test_coco_is_converted_and_a_pretrained_decoder_stays_frozen(real_data, small_gpt2, tmp_path):
    from_coco.main(str(real_data / "regions/tiny-coco.tar.gz"), tmp_path / "coco")
    flags = ["--data", tmp_path / "coco", *FLAGS, "--weights", small_gpt2[1], "--channels", 3]

    experiment = Regions(RegionsSettings(**parse(["regions", *map(str, flags)])[2]))

    assert "toothbrush" in experiment.facts["regions"] and experiment.facts["synthetic"]
    assert len(experiment.val_data()) == 50 and experiment.train_data()[0]["image"].shape == (32, 32, 3)
    paths = [path for path, _ in nnx.to_flat_state(nnx.state(experiment.initial_model(nnx.Rngs(0)).writer))]
    learns = experiment.trainer_options()["trainable"]
    assert {path[0] for path in paths if not learns(("writer", *path), None)} == {"gpt2"}
