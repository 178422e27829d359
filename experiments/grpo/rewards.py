"""The user's reward functions, which run in Python on each host while a step waits for them."""

import importlib.util
import inspect
import math
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import jaxpar
from experiments.shared.experiment import log
from experiments.shared.splits import fingerprint
from experiments.shared.texts import Texts, question


class Rewards:
    """Scores the answers to a prompt, whose record it finds by the number that `numbered` gave it."""

    def __init__(self, names: Sequence[str], texts: Callable[[], Texts]) -> None:
        if not names:
            raise jaxpar.InputError("Give --reward FILE.py:FUNCTION, a function of (prompts, completions, **columns).")
        self._functions = {name: _imported(name) for name in names}
        self._texts, self._lock = texts, threading.Lock()  # Devices call at the same time.
        self._sources: list[tuple[int, Any]] = []
        self._has_failed = False

    @property
    def digest(self) -> str:
        """Tells whether a resumed run has the same functions."""
        return fingerprint(
            inspect.getsource(fn) if inspect.isfunction(fn) else name for name, fn in self._functions.items()
        )

    def first_number(self, records: Any) -> int:
        """The number of the first of these records. Training's come first, so they are the same when it resumes."""
        first = self._sources[-1][0] + len(self._sources[-1][1]) if self._sources else 0
        self._sources.append((first, records))
        return first

    def __call__(self, numbers: np.ndarray, tokens: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """From `[rows]`, `[rows, answers, tokens]` and `[rows, answers]`. Padding has no tokens, and gets 0."""
        rewards = np.zeros(lengths.shape, np.float32)
        tokens, lengths = np.asarray(tokens), np.asarray(lengths)
        with self._lock:
            for row in np.flatnonzero(lengths.any(-1)):
                answers = [answer[:length].tolist() for answer, length in zip(tokens[row], lengths[row], strict=True)]
                first, records = next(each for each in reversed(self._sources) if each[0] <= int(numbers[row]))
                try:
                    rewards[row] = self._of_answers(records[index := int(numbers[row]) - first], answers)
                except Exception:  # Raised inside a step, it would leave the other devices waiting. A NaN stops all.
                    rewards[row] = math.nan
                    if not self._has_failed:
                        log.exception("A reward function failed on the answers to %s.", records.describe(index))
                    self._has_failed = True
        return rewards

    def _of_answers(self, record: dict[str, Any], answers: list[list[int]]) -> np.ndarray:
        prompt, texts = question(record)[0], self._texts().tokenizer.decode_batch(answers)
        given = {name: [value] * len(answers) for name, value in record.items() if name != "prompt"}
        given |= {"prompts": [prompt] * len(answers), "completion_ids": answers}
        given["completions"] = (
            texts if isinstance(prompt, str) else [[{"role": "assistant", "content": x}] for x in texts]
        )
        total = np.zeros(len(answers))
        for name, function in self._functions.items():
            wanted = inspect.signature(function).parameters
            takes_all = any(each.kind is each.VAR_KEYWORD for each in wanted.values())
            found = function(**{key: value for key, value in given.items() if takes_all or key in wanted})
            rewards = np.array([0 if each is None else each for each in found], float)
            if rewards.shape != total.shape or not np.isfinite(rewards).all():
                raise ValueError(f"{name} must return {len(answers)} finite numbers, but returned {found!r:.200}.")
            total += rewards
        return total


def _imported(name: str) -> Callable[..., Any]:
    file, _, function = name.rpartition(":")
    path = Path(file).expanduser()
    if path.suffix != ".py" or not path.is_file():
        raise jaxpar.InputError(
            f"--reward {name} must name a Python file and a function in it, as in rewards.py:score."
        )
    key = f"jaxpar_rewards_{fingerprint([str(path.absolute()), path.read_bytes().hex()])}"
    if key not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(key, path)
        sys.modules[key] = importlib.util.module_from_spec(spec)
        sys.path.append(str(path.absolute().parent))  # It may import its neighbours.
        spec.loader.exec_module(sys.modules[key])
    if not callable(found := getattr(sys.modules[key], function, None)):
        raise jaxpar.InputError(f"{file} has no function named {function}. Check --reward.")
    return found
