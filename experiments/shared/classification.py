"""The `predict` command of classifiers."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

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

    def likeliest(model: Any, batch: Any) -> tuple[jax.Array, jax.Array]:
        probabilities = jax.nn.softmax(logits(model, batch).astype("float32"))
        return probabilities.argmax(-1), probabilities.max(-1)

    found, skipped, rows = trainer.predict(data, likeliest), trainer.unreadable, []
    for row, (label, probability) in enumerate(zip(*found, strict=True)):
        answer = ("", "") if row in skipped else (classes[label], round(float(probability), 6))
        rows.append((names[row] if names else row, *answer, *([truths[row]] if truths else [])))
    header = ("example", "class", "probability", *(["label"] if truths else []))
    if jaxpar.cluster.rank() == 0:
        write_csv(folder / "predictions.csv", header, rows)
    lone = dict(zip(header[1:], rows[0][1:], strict=True)) if truths and len(rows) == 1 else {}
    return {"examples": len(rows) - len(skipped), "skipped": len(skipped)} | lone
