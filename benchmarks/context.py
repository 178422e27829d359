"""The memory of a LoRA step of Llama-3-8B on one packed row, by its length, compiled for an H100. Nothing is run."""

from typing import Any

import jaxpar
from benchmarks.large_models import LLAMA_3_8B, decoder
from benchmarks.timing import Figures

LENGTHS = [2**power for power in range(12, 18)]
_LONGEST = 507_904


def lora_plan(length: int, remat: str | None = "blocks/*", **changes: Any) -> jaxpar.Plan:
    return decoder(LLAMA_3_8B | changes, length, lora=True).plan("h100:1", remat=remat)


def longest() -> Figures:
    plan = lora_plan(_LONGEST, remat=None)
    figures = {"fits": plan.fits, "GB": plan.memory_per_device / 1e9, "GB on the host": plan.on_the_host / 1e9}
    return Figures(f'{_LONGEST:,} tokens under strategy="auto", compiled', figures)


def run(_: int) -> list[Figures]:
    sizes = {f"{length:,} tokens": lora_plan(length).memory["temporaries"] / 1e9 for length in LENGTHS}
    return [Figures("Llama-3-8B with LoRA on an H100, compiled GB of activations", sizes), longest()]
