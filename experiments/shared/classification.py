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
    truths: Sequence[str] | None = None,
) -> dict[str, Any]:
    """Writes `predictions.csv`: each example's likeliest class and its probability, in input order.

    Args:
        logits: `logits(model, batch)` gives `[rows, classes]`.
        names: What to call the examples; by default their positions. A skipped one keeps its row, with empty cells.
        truths: Each example's true class, or "", for a `label` column. A lone example's row then joins the summary.
    """
    found = trainer.predict(data, lambda model, batch: _likeliest_class(logits(model, batch)))
    skipped = trainer.unreadable
    rows = []
    for row, (label, probability) in enumerate(zip(found["label"], found["probability"], strict=True)):
        answer = ("", "") if row in skipped else (classes[label], round(float(probability), 6))
        rows.append((names[row] if names else row, *answer, *([truths[row]] if truths else [])))
    header = ("example", "class", "probability", *(["label"] if truths else []))
    if jaxpar.cluster.rank() == 0:
        write_csv(folder / "predictions.csv", header, rows)
    lone = dict(zip(header[1:], rows[0][1:], strict=True)) if truths and len(rows) == 1 else {}
    return {"examples": len(rows) - len(skipped), "skipped": len(skipped)} | lone


def _likeliest_class(logits: jax.Array) -> dict[str, jax.Array]:
    probabilities = jax.nn.softmax(logits.astype(jnp.float32))
    return {"label": probabilities.argmax(-1), "probability": probabilities.max(-1)}
