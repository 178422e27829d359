"""Fine-tunes a hub model, and saves it for transformers: python examples/fine_tune.py FOLDER"""

import sys

import numpy as np
import optax

import jaxpar

NAME, WORDS = "sentence-transformers/all-MiniLM-L6-v2", ["dull", "fine", "awful", "great", "boring", "lovely"]
model, tokenizer = jaxpar.models.load(NAME, classes=["bad", "good"]), jaxpar.models.load_tokenizer(NAME)
tokenizer.enable_padding()
ids = np.array([text.ids for text in tokenizer.encode_batch([f"The film was {word}." for word in WORDS])])
xent = optax.softmax_cross_entropy_with_integer_labels
trainer = jaxpar.Trainer(model, optax.adamw(1e-4), lambda m, b: xent(m(b["ids"], b["ids"] > 0), b["y"]), batch_size=6)
trainer.fit({"ids": ids, "y": np.arange(len(ids)) % 2}, epochs=15)
jaxpar.models.save(trainer.model, sys.argv[1])  # transformers.pipeline("text-classification", FOLDER) loads it.
