"""SmolLM2-135M against transformers: a LoRA step with PEFT, and batched greedy generation, both computed in float32.

Both sides get the same tokens, in full rows with no padding to save, and must give the same first loss and the same
texts. Each has a process of its own, whose peak memory is reported, and they take turns.
"""

import contextlib
import functools
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import Figures, Result, interleave

WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, RATE, ROWS, LENGTH = 16, 1e-4, 2, 512
PROMPTS, MAX_TOKENS = 16, 64
MOST_ROUNDS = 5

_TOKENS = np.random.default_rng(0).integers(100, 20000, (ROWS, LENGTH))
_PROMPTS = [_TOKENS[0, 32 * n : 32 * n + 17 + n].tolist() for n in range(PROMPTS)]


def _lora_step() -> Callable[[np.ndarray], float]:
    import optax

    import jaxpar

    jaxpar.init(devices="cpu")
    model = jaxpar.models.load(WEIGHTS)
    trainable = jaxpar.lm.lora(model, RANK)

    def loss(model: Any, batch: Any) -> Any:
        return jaxpar.lm.token_losses(model, batch["tokens"])[:, 1:]

    trainer = jaxpar.Trainer(model, optax.adamw(RATE), loss, batch_size=ROWS, trainable=trainable, quiet=True)
    return lambda tokens: trainer.fit({"tokens": tokens}, steps=trainer.step + 1)[-1]["loss"]


def _generator() -> Callable[[list[list[int]]], list[list[int]]]:
    import jaxpar

    jaxpar.init(devices="cpu")
    return functools.partial(jaxpar.lm.generate, jaxpar.models.load(WEIGHTS), max_tokens=MAX_TOKENS, stop=[])


@functools.cache
def _worker(contender: str, task: str) -> Callable[[Any], Any]:
    if contender == "jaxpar":
        return _lora_step() if task == "LoRA step" else _generator()
    from benchmarks.peers import language_transformers as peer

    return peer.lora_step(WEIGHTS, RANK, RATE) if task == "LoRA step" else peer.generator(WEIGHTS, MAX_TOKENS)


def _work(contender: str, task: str) -> Any:
    return _worker(contender, task)(_TOKENS if task == "LoRA step" else _PROMPTS)


def _peak_megabytes() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 // 10**6


def _compare(task: str, tokens: int, target: float, rounds: int) -> list[Result]:
    first: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        pools = {
            name: stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            for name in ("jaxpar", "transformers")
        }

        def timed(name: str) -> int:
            first.setdefault(name, pools[name].submit(_work, name, task).result())
            return tokens

        runs: dict[str, Callable[[], int]] = {name: functools.partial(timed, name) for name in pools}
        comparison = interleave(task, runs, rounds=min(rounds, MOST_ROUNDS), target=target, unit="tokens/s")
        peaks = {name: pool.submit(_peak_megabytes).result() for name, pool in pools.items()}
    if not np.allclose(first["jaxpar"], first["transformers"], rtol=0, atol=1e-4):
        raise RuntimeError(f"jaxpar and transformers differ in the {task}, so their rates can't be compared.")
    return [comparison, Figures(f"{task}, peak MB", peaks)]


def run(rounds: int) -> list[Result]:
    return [
        *_compare("LoRA step", ROWS * LENGTH, 1.3, rounds),
        *_compare("generation", PROMPTS * MAX_TOKENS, 2, rounds),
    ]
