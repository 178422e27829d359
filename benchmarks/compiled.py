"""jaxpar's steps against an expert's, as the real compilers make them for GPUs and TPUs. Nothing is run or timed."""

import os
from typing import Any

import jax

import jaxpar
from benchmarks.large_models import COMPARED, LARGE, Job
from benchmarks.peers import expert_step
from benchmarks.timing import Figures
from benchmarks.workload import HARDWARE_VARIABLE
from jaxpar.backend import O1, Hardware, absent_devices, collectives_in, cycles_in, memory_of


def planned(job: Job, hardware: str, **options: Any) -> jaxpar.Plan:
    return job.plan(hardware, strategy=job.strategy, **options)


def compared(job: Job, hardware: str) -> dict[str, Any]:
    ours, devices = planned(job, hardware), absent_devices(Hardware.parse(hardware))
    step = expert_step.compiled(job, devices, {"optimization_level": O1} if devices[0].platform == "gpu" else {})
    text = step.as_text()
    traffic = collectives_in(text, len(devices))
    pairs = {
        "memory": (ours.memory_per_device, memory_of(step)),
        "bytes sent": (sum(each.sent for each in ours.traffic), sum(each.sent for each in traffic)),
        "collectives": (sum(ours.collectives.values()), sum(each.times for each in traffic)),
        "cycles": (ours.cycles or 0, cycles_in(text)),
    }
    figures: dict[str, Any] = {}
    for name, (own, experts) in pairs.items():
        if experts:
            figures |= {name: own, f"expert's {name}": experts, f"{name} ratio": own / experts}
    return figures


def exactly(job: Job, hardware: str) -> dict[str, Any]:
    """With a lane for each device, against the usual step."""
    plans = planned(job, hardware, exact=jaxpar.Exact(Hardware.parse(hardware).count)), planned(job, hardware)
    figures: dict[str, Any] = {}
    for name, (exact, usual) in {
        "memory": [plan.memory_per_device for plan in plans],
        "bytes sent": [sum(each.sent for each in plan.traffic) for plan in plans],
    }.items():
        figures |= {name: exact, f"usual {name}": usual, f"{name} ratio": exact / usual}
    return figures


def at_scale(job: Job, hardware: str, **options: Any) -> dict[str, Any]:
    found = planned(job, hardware, **options)
    return {"memory": found.memory_per_device, "bytes sent": sum(x.sent for x in found.traffic), **found.collectives}


def run(rounds: int) -> list[Figures]:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_default_matmul_precision", None)  # The timed benchmarks' setting would slow bfloat16 too.
    results = []
    for hardware in os.environ[HARDWARE_VARIABLE].split():
        try:
            absent_devices(Hardware.parse(hardware))
        except jaxpar.InputError as error:
            results.append(Figures(hardware, {"not compiled:": str(error)}))
            continue
        results += [
            Figures(f"{name}, compiled for {hardware}", compared(job, hardware)) for name, job in COMPARED.items()
        ]
        if hardware == "h100:8":
            results += [
                Figures(f"exact {name}, compiled for h100:8", exactly(job, hardware)) for name, job in COMPARED.items()
            ]
            results += [
                Figures("6.4 billion weights, compiled for h100:8", at_scale(LARGE, hardware)),
                Figures("6.4 billion weights, compiled for h100:1024", at_scale(LARGE, "h100:1024")),
                Figures("The same in groups of 8", at_scale(LARGE, "h100:1024", fsdp_group=8)),
            ]
    return results
