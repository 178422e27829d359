"""Aligning a language model with pairs of a chosen and a rejected answer, by direct preference optimisation."""
