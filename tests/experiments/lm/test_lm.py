import csv
import math

import jax
import numpy as np
import pytest

import jaxpar
from jaxpar.models import Gpt2, Gpt2Config
from tests.data.files import write_jsonl, write_parquet
from tests.experiments.regions.tiny import random_gpt2
from tests.experiments.shared.commands import refusal, run

TINY = ["--decoder", 1, 16, 2, "--length", 16, "--devices", 1]
GPT2 = "distilbert/distilgpt2"


def test_packed_documents_get_the_logits_that_they_get_alone():
    model, documents = random_gpt2(Gpt2Config(12, 0, 16, 2, 8, 2, 8)), [[1, 2, 3, 4, 5, 6], [7, 8, 9, 10], [11, 3]]
    row = jax.tree.map(lambda x: x[None], jaxpar.data.pack(documents, 16)[0])
    packed = jax.jit(lambda m: m(row["tokens"], segments=row["segments"], positions=row["positions"]))(model)
    alone = jax.jit(Gpt2.__call__)(model, np.array([each + [0] * (6 - len(each)) for each in documents]))
    expected = np.concatenate([logits[: len(each)] for logits, each in zip(alone, documents, strict=True)])
    np.testing.assert_allclose(packed[0, :12], expected, atol=1e-5)


def test_pretraining_on_a_mixture_then_eval_and_predict(tmp_path, capsys):
    texts = ["abcabc" * (1 + n % 5) for n in range(40)]
    write_parquet(tmp_path / "a.parquet", [{"id": n, "Text": text} for n, text in enumerate(texts)])
    np.tile(np.arange(10, dtype=np.uint16), 300).tofile(tmp_path / "b.bin")
    (tmp_path / "new.txt").write_text("abcabc\n\nzebra é\n")
    out = ["--out", tmp_path / "run", "--devices", 1]
    train = ["lm", "--data", tmp_path / "a.parquet", "--mix", tmp_path / "b.bin", "--shares", 3, 1, *TINY[:-2], *out]

    trained = run(capsys, *train, "--steps", 60, "--learning-rate", 0.02)

    assert trained["tokens"] == sum(len(text) + 1 for text in texts[-4:])
    assert trained["perplexity"] == pytest.approx(math.exp(trained["loss"])) and trained["perplexity"] < 2
    assert run(capsys, "lm", "eval", *out) == pytest.approx(trained)
    unpacked = run(capsys, "lm", "eval", *out, "--data", tmp_path / "new.txt", "--no-pack")
    run(capsys, "lm", "predict", *out, "--data", tmp_path / "new.txt")
    with (tmp_path / "run-predictions/predictions.csv").open() as file:
        tokens, losses = np.array([(row["tokens"], row["loss"]) for row in csv.DictReader(file)], float).T
    assert tokens.tolist() == [7, 9] and losses[0] < 1 < losses[1]
    assert np.average(losses, weights=tokens) == pytest.approx(unpacked["loss"], abs=1e-4)


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([{"a": "x", "b": "y"}] * 2, [], "--text-column"),
        ([{"source": "web"}, *[{"source": "web", "text": "x"}] * 2], [], "a.jsonl, line 1 has the columns source"),
        ([{"text": "x"}] * 2, ["--decoder", 80, 12800, 100], "157.3 billion weights"),
        ([{"text": "x"}], [], "too few documents"),
        ([{"tokens": [1, 999]}] * 2, [], "tokens from 1 to 999, but the model has 257"),
        ([{"text": "x" * 20}] * 2, ["--no-pack"], "more than --length 16"),
        ([{"text": "x"}] * 2, ["--mix", "b.bin"], "--steps"),
        ([{"text": "x"}] * 2, ["--lora", 2], "--weights"),
    ],
)
def test_refusals(rows, flags, message, tmp_path, capsys):
    write_jsonl(tmp_path / "a.jsonl", rows)
    assert message in refusal(capsys, "lm", "--data", tmp_path, *TINY, *flags)


@pytest.mark.external
def test_distilgpt2_gives_the_loss_of_transformers(real_data, tmp_path, capsys):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    texts = [line.split("\t")[0].strip() for line in (real_data / "sst2/SST-2/dev.tsv").read_text().splitlines()[1:]]
    texts = [text for text in texts if len(text) < 70][:40]
    write_jsonl(tmp_path / "val.jsonl", [{"text": text} for text in texts[:8]])
    write_jsonl(tmp_path / "train.jsonl", [{"text": text} for text in texts[8:]])
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(GPT2).eval()
    documents = [torch.tensor([[50256, *tokenizer(text)["input_ids"], 50256]]) for text in texts[:8]]
    with torch.no_grad():
        losses = [theirs(ids, labels=ids).loss.item() for ids in documents]
    counts = [ids.shape[1] - 1 for ids in documents]
    del theirs

    flags = ["--weights", GPT2, "--data", tmp_path, "--length", 48, "--batch-size", 2, "--devices", 1]
    for packing in ("--pack", "--no-pack"):
        before = run(capsys, "lm", "eval", *flags, packing)
        assert before["tokens"] == sum(counts)
        assert before["loss"] == pytest.approx(np.average(losses, weights=counts), abs=1e-3)
