"""Whole models in and out: the original's checkpoints, and this experiment's own runs and exports."""
