"""Supervised fine-tuning of a language model, on conversations or on prompts with their completions."""
