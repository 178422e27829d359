"""Tiny checkpoints in Hugging Face's layout, and synthetic reviews for them."""

import json

import numpy as np
from safetensors.numpy import save_file

GOOD, BAD, FILLER = ["good", "fine"], ["bad", "dull"], ["the", "film", "is", "very", "na", "null", ","]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *GOOD, *BAD, *FILLER, "##s"]
WIDTH, POSITIONS = 8, 24


def distilbert(folder, classes=(), **config):
    """Writes a random one-layer model, with a head if it has classes."""
    layers = {f"attention.{name}_lin": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
    layers |= {
        "ffn.lin1": (12, WIDTH),
        "ffn.lin2": (WIDTH, 12),
        "sa_layer_norm": (WIDTH,),
        "output_layer_norm": (WIDTH,),
    }
    shapes = {f"distilbert.transformer.layer.0.{name}": shape for name, shape in layers.items()}
    shapes["distilbert.embeddings.LayerNorm"] = (WIDTH,)
    shapes["distilbert.embeddings.word_embeddings"] = (len(VOCABULARY), WIDTH)
    shapes["distilbert.embeddings.position_embeddings"] = (POSITIONS, WIDTH)
    if classes:
        shapes |= {"pre_classifier": (WIDTH, WIDTH), "classifier": (len(classes), WIDTH)}
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = rng.normal(len(shape) == 1, 0.1 if "position" in name else 0.4, shape)
        if not name.endswith("_embeddings"):
            tensors[f"{name}.bias"] = rng.normal(0, 0.05, shape[0])

    folder.mkdir(exist_ok=True)
    save_file({name: tensor.astype(np.float32) for name, tensor in tensors.items()}, folder / "model.safetensors")
    sizes = {"dim": WIDTH, "hidden_dim": 12, "n_heads": 2, "n_layers": 1, "max_position_embeddings": POSITIONS}
    names = {"model_type": "distilbert", "vocab_size": len(VOCABULARY), "id2label": dict(enumerate(classes))}
    # Each place with dropout takes a second to compile, so only attention has it.
    rates = {"dropout": 0, "seq_classif_dropout": 0, "attention_dropout": 0.2}
    (folder / "config.json").write_text(json.dumps(sizes | names | rates | config))
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    return folder


def reviews(count, seed=0):
    """Texts of 1 to 9 words, of which the first decides the label."""
    rng = np.random.default_rng(seed)
    kinds = [("positive", GOOD), ("negative", BAD)] * count
    return [
        (" ".join([rng.choice(words), *rng.choice(FILLER, rng.integers(0, 9))]), label)
        for label, words in kinds[:count]
    ]


def write_tsv(path, rows, header=("sentence", "label")):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in [header, *rows]), encoding="utf-8")
    return path
