"""Loads the examples for `check`, and finds the devices to compare on, if need be in a new process."""

import contextlib
import dataclasses
import itertools
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import jax
import numpy as np
import optax

from jaxpar._activity import doing
from jaxpar._errors import InputError, check_count
from jaxpar._trees import PyTree, named_leaves
from jaxpar.data import Collate, Pick, Sampler, load_examples, schedule_for, training_source
from jaxpar.exact import check_lanes
from jaxpar.steps import StepDescription, StepOptions, called, is_builder, takes_step_options
from jaxpar.tools.check._compare import CheckReport, Outcome, examine
from jaxpar.tools.check._probe import Subject

_EMULATED, _MOST_EMULATED = 4, 64
_LOADED_TWICE = 64  # Enough examples to meet a transform that acts one time in ten.
_LOADING = (
    "A transform uses a global generator (np.random, random, torch), keeps one of its own, or changes its source in "
    "place. Wrap it in jaxpar.data.map(source, fn), and draw only from the rng that fn(example, rng) is given."
)
_PROGRAM = "import sys; from jaxpar.tools.check._check import serve; serve(*sys.argv[1:])"
_SETTINGS = ("jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable", "jax_compilation_cache_dir")


@takes_step_options
def check(
    model: Any,
    loss: Callable[..., Any] | Mapping[str, Callable[..., Any]],
    data: Any,
    *,
    optimizer: optax.GradientTransformation | Mapping[str, optax.GradientTransformation] | None = None,
    devices: int | None = None,
    step: int = 0,
    sampler: Sampler | None = None,
    collate: Collate | None = None,
    **options: Any,
) -> CheckReport:
    """Tests that one train step gives the same result on one device and several, padded and not, and loaded twice.

    The arguments are those of `Trainer` and `fit`. The optimizer, strategy and precision matter only for the reported
    collectives and memory. Each phase is compared from the starting weights. Nothing is trained or written.
    With `exact`, it also runs the whole step on one device and on several, and compares every bit.

    Args:
        devices: How many to compare with one. By default all of this process's, or 4 if it has one. If there are too
            few, CPU devices are emulated in a subprocess.
        step: The `ctx.step` to check at, for a loss whose terms start late.
    """
    chosen = StepOptions.of(options)
    check_count("step", step, 0)
    check_count("devices", devices, 2, optional=True)
    check_lanes(chosen.exact, devices or 1)
    no_optimizer = dict.fromkeys(loss, optax.identity()) if isinstance(loss, Mapping) else optax.identity()
    model = called(model) if is_builder(model) else model
    description = StepDescription.of(model, optimizer or no_optimizer, loss, chosen)
    source = training_source(data, sampler=sampler, alone=True)
    schedule = schedule_for(source, chosen.batch_size, chosen.seed, shuffle=True, sampler=sampler)

    def load(pick: Pick) -> PyTree:
        return load_examples(source, pick, schedule.seed, collate)

    with doing("checking the model", patient=True):
        picks = schedule.picks(0, until_epoch=1)
        first = next(picks)
        loads = _compare_loads(load, [first, *itertools.islice(picks, max(_LOADED_TWICE // len(first.indices) - 1, 0))])
        rows = np.resize(np.arange(len(first.indices)), first.padded_rows)
        subject = Subject(
            dataclasses.replace(description, options=dataclasses.replace(chosen, batch_size=len(rows))),
            weights=jax.device_get(description.architecture.weights_of(model)),
            examples=jax.tree.map(lambda column: column[rows], load(first)),
            step=int(step),
            has_optimizer=optimizer is not None,
        )
        if present := _present_devices(devices):
            report = examine(subject, present)
        elif (devices or 0) > _MOST_EMULATED:
            raise InputError(f"check emulates at most {_MOST_EMULATED} devices, not {devices}. Ask for fewer.")
        else:
            report = _examine_in_child(subject, devices or _EMULATED)
    return dataclasses.replace(report, _outcomes=(loads, *report._outcomes))


def _compare_loads(load: Callable[[Pick], PyTree], picks: Iterable[Pick]) -> Outcome:
    comparison = "two loads of the same examples"
    for pick in picks:
        first, again = ({name: np.array(x) for name, x in named_leaves(load(pick)).items()} for _ in range(2))
        for name, (row, index) in itertools.product(first | again, enumerate(pick.indices)):
            if not (name in first and name in again and _same(first[name][row], again[name][row])):
                field = f"The field {name!r}" if name else "The array"
                return Outcome(comparison, f"{field} of example {index} differs.\n{_LOADING}")
    return Outcome(comparison)


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    return one.shape == other.shape and one.tobytes() == other.tobytes()


def _present_devices(count: int | None) -> list[Any] | None:
    """Finds enough accelerators, or else CPU devices. In a job of several processes, none can be used alone."""
    if jax.process_count() == 1:
        for platform in (None, "cpu"):
            with contextlib.suppress(RuntimeError):  # The CPU backend may be switched off.
                if len(devices := jax.devices(platform)) >= (count or 2):
                    return devices[:count]
    return None


def _examine_in_child(subject: Subject, devices: int) -> CheckReport:
    """Runs the comparisons in a new process, since JAX can't add devices once it has started."""
    fix = f"To check in this process, call jaxpar.init(cpu_devices={devices}) before making any array."
    with tempfile.TemporaryDirectory() as folder:
        question, answer = Path(folder, "subject"), Path(folder, "report")
        try:
            with question.open("wb") as file:
                pickle.dump({name: jax.config.values[name] for name in _SETTINGS}, file)
                cloudpickle.dump(subject, file)
        except Exception as error:
            raise InputError(f"The model or the loss can't be sent to another process ({error}). {fix}") from error
        environment = os.environ | {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(devices),
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),  # noqa: PTH100
        }
        command = [sys.executable, "-c", _PROGRAM, str(question), str(answer)]
        child = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
        if child.returncode:
            raise RuntimeError(
                f"The check's process ended with status {child.returncode}:\n{child.stderr[-4000:].strip()}\n{fix}"
            )
        report: CheckReport = pickle.loads(answer.read_bytes())
        return report


def serve(question: str, answer: str) -> None:
    """The program of that process. It reads the subject from one file, and writes the report to the other."""
    with Path(question).open("rb") as file:
        for name, value in pickle.load(file).items():
            jax.config.update(name, value)
        subject = pickle.load(file)
    Path(answer).write_bytes(pickle.dumps(examine(subject, jax.devices())))
