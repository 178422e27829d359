"""Scores of the generated text: on lower-cased tokens, and as the original computes them."""
