"""Against the transformers package."""

import numpy as np
import pytest
from flax import nnx

from experiments.text.data import batching
from experiments.text.experiment import Text, _logits
from experiments.text.settings import TextSettings
from tests.experiments.text.files import VOCABULARY, reviews, write_tsv

pytestmark = pytest.mark.external

SST2_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.mark.parametrize("family", ["Bert", "DistilBert"])
def test_logits_and_gradients_of_cut_pairs(tmp_path, family):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "initializer_range": 0.5}
    sizes["intermediate_size" if family == "Bert" else "hidden_dim"] = 20
    config = getattr(transformers, f"{family}Config")(vocab_size=len(VOCABULARY), num_labels=3, **sizes)
    theirs = getattr(transformers, f"{family}ForSequenceClassification")(config).eval()
    for weight in theirs.parameters():
        weight.data += 0.1 * torch.randn_like(weight)  # Biases and norms start out as zeros and ones.
    tokenizer = getattr(transformers, f"{family}Tokenizer")(vocab={word: n for n, word in enumerate(VOCABULARY)})
    theirs.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    first, second = ([text for text, _ in reviews(9, seed)] for seed in (0, 1))
    rows = zip(first, second, [0, 1, 2] * 3, strict=True)
    file = write_tsv(tmp_path / "pairs.tsv", rows, ("sentence1", "sentence2", "label"))

    text = Text(TextSettings(data=str(file), weights=str(tmp_path / "model"), max_length=14), {})
    text.facts = text.pretrained_facts()
    data = text.test_data()
    batch = batching(data, text.settings, training=False)["collate"]([data[row] for row in range(9)])

    def total(model):
        logits = _logits(model, batch)
        return logits[:, 0].sum(), logits

    gradients, logits = nnx.jit(nnx.grad(total, has_aux=True))(text.initial_model(nnx.Rngs(0)))

    expected = theirs(
        **tokenizer(first, second, padding=True, truncation=True, max_length=14, return_tensors="pt")
    ).logits
    expected[:, 0].sum().backward()
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-4)
    np.testing.assert_allclose(gradients.words.embedding[...], theirs.get_input_embeddings().weight.grad, atol=1e-3)


def test_under_15_percent_of_sst2s_training_tokens_are_padding(real_data):
    text = Text(TextSettings(data=str(real_data / "sst2"), weights=SST2_MODEL))
    data, options = text.train_data(), text.fit_options()
    sampler, real, computed = options["sampler"], 0, 0
    for step in sampler(0, 0):
        batch = options["collate"]([data[row] for row in step])
        real += np.count_nonzero(batch["ids"])
        computed += sampler.padded_rows(step) * batch["ids"].shape[1]
    assert len(data) == 10_000 and 1 - real / computed < 0.15
