"""Where each train step's time goes, by kind of operation.

It runs on one core, where XLA's operations follow each other and their times add up to the step's.
"""

import os
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import jax

import jaxpar
from benchmarks import digits, distilbert, mlp, partseg, resnet, training
from benchmarks.timing import Figures, cores

# Each is sought in an operation's text in the compiled program, and the first that is found names it.
_KINDS = {
    "optimizer": r"train_step\)/cond/",
    "random bits": r"threefry|_bernoulli",
    "convolutions": r" convolution\(",
    "matrix products": r" dot\(",
    "copies for kernel gradients": r"_in_chunks",
    "sums and maxima": r'/reduce\w*"',
    "other passes over memory": r"",
}
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(([\w.\-]+) = .*)$", re.MULTILINE)
_COMPUTATION = re.compile(r"^%([\w.\-]+) \(.*?^}", re.MULTILINE | re.DOTALL)
_LIBRARY_CALL = re.compile(r"kind=kCustom, calls=%([\w.\-]+)")
_HOLDS_OTHERS = re.compile(r" (while|conditional|call)\(")


def _operations(program: str) -> dict[str, str]:
    """Each operation's line by its name. One that XLA hands to a library has its body too, which says what it is."""
    bodies = {found[1]: found[0] for found in _COMPUTATION.finditer(program)}
    return {
        name: line + bodies[call[1]] if (call := _LIBRARY_CALL.search(line)) else line
        for line, name in _INSTRUCTION.findall(program)
    }


def shares(trainer: jaxpar.Trainer, data: Any, steps: int) -> dict[str, float]:
    batch = next(trainer.batches(data))
    step = trainer.train_step.lower(trainer.state, batch).compile()  # type: ignore[attr-defined]
    lines = _operations(step.as_text())
    state, _ = jax.block_until_ready(step(trainer.state, batch))
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(steps):
                state, _ = jax.block_until_ready(step(state, batch))
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))

    nanoseconds: Counter[str] = Counter()
    for event in (event for plane in trace.planes for thread in plane.lines for event in thread.events):
        line = lines.get(event.name)
        if line and not _HOLDS_OTHERS.search(line):
            nanoseconds[next(kind for kind, sign in _KINDS.items() if re.search(sign, line))] += int(event.duration_ns)
    total = nanoseconds.total()
    return {"milliseconds": total / steps / 1e6} | {kind: own / total for kind, own in nanoseconds.most_common()}


def run(rounds: int) -> list[Figures]:
    if not hasattr(os, "sched_setaffinity"):
        print("profile: not run. It needs Linux.", file=sys.stderr)
        return []
    os.sched_setaffinity(0, cores()[:1])
    jaxpar.init(devices="cpu")
    found = {
        work.name: shares(training.trainer_for(work, 1), work.data, rounds * repeats)
        for work, repeats in (
            (mlp.workload(), 100),
            (digits.workload(), 100),
            (resnet.workload(1), 1),
            (distilbert.workload(), 1),
        )
    }
    found["partseg"] = shares(partseg.trainer_on(1), partseg.shapes(), rounds)
    return [Figures(f"{name}'s step on one core", values) for name, values in found.items()]
