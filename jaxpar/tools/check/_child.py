"""Runs the comparisons in a new process, since JAX can't add devices once it has started."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import cloudpickle
import jax

from jaxpar._errors import InputError
from jaxpar.tools.check._examine import examine
from jaxpar.tools.check._report import CheckReport
from jaxpar.tools.check._subject import Subject

_PROGRAM = "import sys; from jaxpar.tools.check._child import serve; serve(*sys.argv[1:])"
_SETTINGS = ("jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable", "jax_compilation_cache_dir")


def examine_in_child(subject: Subject, devices: int) -> CheckReport:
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
    with Path(question).open("rb") as file:
        for name, value in pickle.load(file).items():
            jax.config.update(name, value)
        subject = pickle.load(file)
    Path(answer).write_bytes(pickle.dumps(examine(subject, jax.devices())))
