"""SmolLM2-135M against transformers: a LoRA step with PEFT, and batched greedy generation, both computed in float32.

Both sides get the same tokens, in full rows with no padding to save, and must give the same first loss and the same
texts. Each has a process of its own, whose peak memory is reported, and they take turns. One step trains on every
token. The other trains on the last 24 of each 64, as on a conversation's answers.
"""

import contextlib
import functools
import multiprocessing
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import Figures, Result, interleave

WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, RATE, ROWS, LENGTH = 16, 1e-4, 2, 512
BATCHES, MAX_TOKENS = (8, 16, 32), 64
MOST_ROUNDS = 9

_TOKENS = np.random.default_rng(0).integers(100, 20000, (ROWS, LENGTH))


def _lora_step() -> Callable[..., float]:
    import optax

    import jaxpar

    jaxpar.init(devices="cpu")
    model = jaxpar.models.load(WEIGHTS)
    trainable = jaxpar.lm.lora(model, RANK)

    def loss(model: Any, batch: Any) -> Any:
        return jaxpar.Mean(jaxpar.lm.token_losses(model, batch["tokens"], where=batch["trained"]), batch["trained"])

    trainer = jaxpar.Trainer(model, optax.adamw(RATE), loss, batch_size=ROWS, trainable=trainable, quiet=True)
    return lambda **batch: trainer.fit(batch, steps=trainer.step + 1)[-1]["loss"]


def _generator() -> Callable[..., list[list[int]]]:
    import jaxpar

    jaxpar.init(devices="cpu")
    model = jaxpar.models.load(WEIGHTS, dtype="float32")
    return functools.partial(jaxpar.lm.generate, model, max_tokens=MAX_TOKENS, stop=[])


@functools.cache
def _worker(contender: str, trains: bool) -> Callable[..., Any]:
    if contender == "jaxpar":
        return _lora_step() if trains else _generator()
    from benchmarks.peers import language_transformers as peer

    return peer.lora_step(WEIGHTS, RANK, RATE) if trains else peer.generator(WEIGHTS, MAX_TOKENS)


def _work(contender: str, given: dict[str, Any]) -> Any:
    return _worker(contender, "trained" in given)(**given)


def _peak_megabytes() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 // 10**6


def _compare(tasks: dict[str, dict[str, Any]], target: float, rounds: int) -> Iterator[Result]:
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in ("jaxpar", "transformers")}
        first: dict[tuple[str, str], Any] = {}

        def timed(name: str, task: str) -> int:
            first.setdefault((name, task), pools[name].submit(_work, name, tasks[task]).result())
            return len(tasks[task]["prompts"]) * MAX_TOKENS if "prompts" in tasks[task] else _TOKENS.size

        for task in tasks:
            runs: dict[str, Callable[[], int]] = {name: functools.partial(timed, name, task) for name in pools}
            yield interleave(task, runs, rounds=min(rounds, MOST_ROUNDS), target=target, unit="tokens/s")
            yield Figures(
                "peak MB so far", {name: pool.submit(_peak_megabytes).result() for name, pool in pools.items()}
            )
        ours, theirs = (first[name, next(iter(tasks))] for name in pools)
        if not np.allclose(ours, theirs, rtol=0, atol=1e-4):
            raise RuntimeError("jaxpar and transformers give different results, so their rates can't be compared.")


def run(rounds: int) -> list[Result]:
    places = np.tile(np.arange(LENGTH), (ROWS, 1))
    marks = {"LoRA step on answers": places % 64 >= 40, "LoRA step on every token": places > 0}
    steps = {task: {"tokens": _TOKENS, "trained": trained} for task, trained in marks.items()}
    prompts = [_TOKENS.ravel()[32 * n : 32 * n + 17 + n % 16].tolist() for n in range(max(BATCHES))]
    batches = {f"generation for {count} prompts": {"prompts": prompts[:count]} for count in BATCHES}
    return [*_compare(steps, 1.3, rounds), *_compare(batches, 2, rounds)]
