"""A LoRA step with transformers and PEFT, and batched greedy generation: float32, the default attention, every core."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM


def lora_step(weights: str, rank: int, rate: float) -> Callable[..., float]:
    import peft

    base = AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], rate, fused=True)

    def step(tokens: np.ndarray, trained: np.ndarray) -> float:
        loss = model(torch.tensor(tokens), labels=torch.tensor(np.where(trained, tokens, -100)), use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def generator(weights: str, max_tokens: int) -> Callable[[list[list[int]]], list[list[int]]]:
    model: Any = AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32).eval()
    model.generation_config.eos_token_id = None

    def generate(prompts: list[list[int]]) -> list[list[int]]:
        longest = max(map(len, prompts))
        tokens = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
        mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        with torch.inference_mode():
            return model.generate(tokens, attention_mask=mask, max_new_tokens=max_tokens)[:, longest:].tolist()

    return generate
