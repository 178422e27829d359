"""The choice of `strategy="auto"` against the cheapest that compiling every candidate finds. Nothing is run."""

import time
from collections.abc import Sequence
from dataclasses import replace
from unittest import mock

from benchmarks.large_models import COMPARED, LARGE, LLAMA_3_2_1B, LLAMA_3_8B, LLAMA_3_70B, Job, decoder
from benchmarks.timing import Figures
from jaxpar.auto import Choice, Search, Trial

_TOLERANCE = 1.05
PAIRS = {
    "ResNet-50, 128 rows": (COMPARED["ResNet-50"], "h100:8"),
    "ResNet-50, 1,024 rows": (replace(COMPARED["ResNet-50"], rows=1024), "a100-40gb:8"),
    "BERT-base, 32 rows": (COMPARED["BERT-base"], "h100:64"),
    "BERT-base, 1,024 rows": (replace(COMPARED["BERT-base"], rows=1024), "a100-40gb:8"),
    "GPT-2, 256 rows": (replace(COMPARED["GPT-2"], rows=256), "a100-40gb:1"),
    "6.4B MLP, 2 rows": (LARGE, "h100:8"),
    "6.4B MLP, 1 row": (replace(LARGE, rows=1), "a100-40gb:64"),
    "6.4B MLP, 64 rows": (replace(LARGE, rows=64), "h200:16"),
    "Llama-3.2-1B, 8 rows of 4,096": (replace(decoder(LLAMA_3_2_1B, 4096), rows=8), "a100:1"),
    "Llama-3.2-1B, a row of 32,768": (decoder(LLAMA_3_2_1B, 32768), "a100-40gb:8"),
    "Llama-3-8B, a row of 8,192": (decoder(LLAMA_3_8B, 8192), "h100:8"),
    "Llama-3-8B with LoRA, a row of 131,072": (decoder(LLAMA_3_8B, 131072, lora=True), "h100:1"),
}


def compared(name: str, job: Job, hardware: str) -> Figures:
    """Goes through the candidates from the cheapest, and compiles each that would beat the choice by over 5%.

    The first that fits, or that wouldn't, bounds the cost of the best.
    """
    searches, own = [], Search.best

    def noted(search: Search, choices: Sequence[Choice]) -> Trial:
        searches.append((search, choices, trial := own(search, choices)))
        return trial

    with mock.patch.object(Search, "best", noted):
        start, plan = time.perf_counter(), job.plan(hardware)
    ((search, choices, trial),) = searches
    figures = {"seconds": time.perf_counter() - start, "compilations": len(search.sizes), "candidates": len(choices)}

    def may_fit(choice: Choice) -> bool:
        if choice not in search.sizes and sum(search.estimate.given(choice).values()) > search.usable:
            return False
        if choice not in search.sizes and plan.cost > _TOLERANCE * search.estimate.seconds(choice):
            search.tried(choice)
        return search.sizes.get(choice, 0) <= search.usable

    least = search.estimate.seconds(next(filter(may_fit, choices)))
    figures |= {"GB": plan.memory_per_device / 1e9, "cost over the best, at most": plan.cost / least}
    return Figures(f"{name} on each of {hardware}: {trial.choice}", figures)


def run(_: int) -> list[Figures]:
    largest = decoder(LLAMA_3_70B, 8192).plan("h100:64")  # Each of its candidates takes minutes, so none is compared.
    figures = largest.settings | {"GB": largest.memory_per_device / 1e9}
    return [*(compared(name, *pair) for name, pair in PAIRS.items()), Figures("Llama-3-70B on h100:64", figures)]
