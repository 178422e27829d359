"""The `predict` command of classifiers."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jaxpar
from experiments.shared.text_files import write_csv


def write_class_predictions(
    trainer: jaxpar.Trainer,
    data: Any,
    logits: Callable[[Any, Any], jax.Array],
    classes: Sequence[str],
    folder: Path,
    *,
    names: Sequence[str] | None = None,
) -> dict[str, int]:
    """Writes `predictions.csv`: each example's likeliest class and its probability, in input order.

    Args:
        logits: `logits(model, batch)` gives `[rows, classes]`.
        names: What to call the examples; by default their positions. A skipped one keeps its row, with empty cells.
    """
    found = trainer.predict(data, lambda model, batch: _likeliest_class(logits(model, batch)))
    # A skipped example's row is zero, which no likeliest class's probability can be.
    rows = [
        (names[row] if names else row, *((classes[label], round(float(probability), 6)) if probability else ("", "")))
        for row, (label, probability) in enumerate(zip(found["label"], found["probability"], strict=True))
    ]
    if jaxpar.cluster.rank() == 0:
        write_csv(folder / "predictions.csv", ("example", "class", "probability"), rows)
    skipped = int((found["probability"] == 0).sum())
    return {"examples": len(rows) - skipped, "skipped": skipped}


def _likeliest_class(logits: jax.Array) -> dict[str, jax.Array]:
    probabilities = jax.nn.softmax(logits.astype(jnp.float32))
    return {"label": probabilities.argmax(-1), "probability": probabilities.max(-1)}
