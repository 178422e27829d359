"""Beam search with transformers' `generate`: its key-value cache, its default attention, and every core."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import GPT2LMHeadModel

Generate = Callable[[list[list[int]], int], list[list[int]]]


def generator(weights: str, *, beams: int, end_token: int, max_tokens: int) -> Generate:
    """A function from prompts and a batch size to the continuations, each up to its end token."""
    model: Any = GPT2LMHeadModel.from_pretrained(weights, dtype=torch.float32).eval()
    options = {"num_beams": beams, "early_stopping": True} if beams > 1 else {}

    def continued(prompts: list[list[int]]) -> list[list[int]]:
        longest = max(map(len, prompts))
        with torch.inference_mode():
            tokens = model.generate(
                torch.tensor([[end_token] * (longest - len(prompt)) + prompt for prompt in prompts]),
                attention_mask=torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]),
                do_sample=False,
                max_new_tokens=max_tokens,
                eos_token_id=end_token,
                pad_token_id=end_token,
                **options,
            )
        rows = tokens[:, longest:].tolist()
        return [row[: row.index(end_token) + 1] if end_token in row else row for row in rows]

    def generate(prompts: list[list[int]], batch_size: int) -> list[list[int]]:
        starts = range(0, len(prompts), batch_size)
        return [row for start in starts for row in continued(prompts[start : start + batch_size])]

    return generate
