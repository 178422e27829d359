"""Runs each part of the self-test in a process of its own, so that a crash or a hang still leaves a result.

This process never imports JAX, which would take the GPUs' memory from the parts.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tyro

from jaxpar._errors import InputError, check_count
from jaxpar.cluster import DeviceRequest, detect
from jaxpar.storage import write_atomically

PASSED, FAILED, MEASURED, NOT_MEASURED = "passed", "failed", "measured", "not measured"
# The seconds that each part may take, besides what those before it left over. They add up to under eight minutes.
_SECONDS = {"machine": 90, "agreement": 120, "attention": 45, "resume": 70, "memory": 55, "rates": 85}
# A process has one peak of memory, so each choice of strategy="auto" needs a process of its own.
_SECONDS |= {f"memory with {choice}": 2 for choice in ("fsdp", "accumulate", "light", "full", "host")}
_PROGRAM = ("-m", __name__)

Result = dict[str, Any]


def selftest(out: Path, devices: str | None = None, cpu_devices: int | None = None) -> int:
    """Tests jaxpar on this machine's devices, in under eight minutes and with no network. Status 1 if a check fails.

    Args:
        out: The JSON file for the results. It is written again after each check.
        devices: "cpu", "gpu", "gpu:0,1" or "tpu". By default, all that JAX finds.
        cpu_devices: Emulate this many CPU devices.
    """
    DeviceRequest.parse(devices)
    check_count("--cpu-devices", cpu_devices, optional=True)
    if (seat := detect(os.environ)) and seat.size > 1:
        raise InputError(f"The self-test is for one process, but {seat.launcher.name} started {seat.size}. Start one.")
    if out.exists() and not out.is_file():
        raise InputError(f"{out} is not a plain file. Give --out a name such as selftest.json.")
    start = deadline = time.monotonic()
    report: dict[str, Any] = {"status": "unfinished", "device": None, "seconds": 0, "results": []}

    def write() -> None:
        report["seconds"] = round(time.monotonic() - start, 1)
        try:
            out.resolve().parent.stat()  # A mistyped folder is refused, not made.
            write_atomically(out.resolve(), json.dumps(report, indent=2) + "\n")
        except OSError as error:
            raise InputError(f"Can't write {out}: {error.strerror or error}. Give another --out.") from None

    write()
    for part, seconds in _SECONDS.items():
        if " with " in part and report["device"] == "cpu":  # The part "memory" has said why it can't be measured.
            continue
        print(f"{part} (at {time.monotonic() - start:.0f} s)", flush=True)
        deadline += seconds
        for result in _results_of([part, json.dumps({"devices": devices, "cpu_devices": cpu_devices})], deadline):
            print(f"  {result['check']}: {_described(result)}", flush=True)
            report["results"].append({"part": part, **result})
            report["device"] = result.get("device", report["device"])
            write()
        if report["device"] is None:  # JAX didn't start, so no other part can.
            break
    counts = Counter(result["status"] for result in report["results"])
    report["status"] = FAILED if counts[FAILED] else "nothing failed"
    write()
    totals = ", ".join(f"{counts[status]} {status}" for status in (PASSED, FAILED, MEASURED, NOT_MEASURED))
    print(f"On {report['device'] or 'no device'}: {totals}. See {out}.")
    return 1 if counts[FAILED] else 0


def _results_of(arguments: list[str], deadline: float) -> Iterator[Result]:
    environment = dict(os.environ)
    if (platforms := environment.get("JAX_PLATFORMS")) and "cpu" not in platforms:
        environment["JAX_PLATFORMS"] += ",cpu"  # For the comparison.
    command = [sys.executable, *_PROGRAM, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        timer = threading.Timer(deadline - time.monotonic(), process.kill)
        timer.start()
        try:
            yield from map(json.loads, process.stdout or ())
            process.wait()
        finally:
            timer.cancel()
            process.kill()
    if process.returncode:
        reason = "it ran out of time" if time.monotonic() >= deadline else f"it ended with status {process.returncode}"
        yield {"check": "the rest of this part", "status": FAILED, "reason": reason}


def _described(result: Result) -> str:
    shown = {name: value for name, value in result.items() if name not in ("check", "status", "traceback")}
    figures = ", ".join(value if name == "reason" else f"{name} {value}" for name, value in shown.items())
    return f"{result['status']} ({figures})"


def main(arguments: list[str]) -> int:
    return tyro.cli(selftest, args=arguments, prog="python -m jaxpar selftest")
