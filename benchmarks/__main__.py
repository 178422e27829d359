"""`python -m benchmarks`: each benchmark in a process of its own, since device counts are fixed once JAX starts."""

import json
import os
import sys
from dataclasses import dataclass
from typing import Annotated, Literal, get_args

import tyro

from benchmarks.timing import run_apart
from benchmarks.workload import HARDWARE_VARIABLE, PRECISION_VARIABLE

Name = Literal[
    "mlp",
    "digits",
    "resnet",
    "distilbert",
    "partseg",
    "masks",
    "exact",
    "processes",
    "checkpoint",
    "growth",
    "start",
    "jpeg",
    "loading",
    "shards",
    "sst2",
    "generation",
    "language",
    "context",
    "choices",
    "wrapped",
    "scale",
    "compiled",
    "profile",
]


@dataclass(frozen=True)
class Options:
    """Times jaxpar against its peers, interleaved in one run, and prints the medians."""

    only: Name | None = None
    """Run just this benchmark."""
    rounds: int = 5
    """How often each contender is timed."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """The compute type of all contenders in mlp, digits, resnet and distilbert."""
    matmul_precision: Literal["highest", "high"] = "highest"
    """On a GPU, for all contenders: highest is float32 and high is TF32."""
    hardware: tuple[str, ...] = ("h100:8", "v5e:8")
    """What the benchmark named compiled compiles for. It needs the extras plan and tpu, but not the hardware."""
    json: Annotated[bool, tyro.conf.FlagCreatePairsOff] = False
    """Make the last line of standard output the ratios and rates, as JSON."""


def main(options: Options) -> int:
    if options.rounds < 1:
        print("error: --rounds must be at least 1.", file=sys.stderr)
        return 2
    os.environ[PRECISION_VARIABLE] = options.precision
    os.environ[HARDWARE_VARIABLE] = " ".join(options.hardware)
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = options.matmul_precision
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peers need GPU memory too.
    results, status = {}, 0
    for name in [options.only] if options.only else get_args(Name):
        try:
            found = run_apart(name, options.rounds)
        except ModuleNotFoundError as error:
            print(f"{name}: not run, for want of {error.name}. Install benchmarks/requirements.txt.", file=sys.stderr)
            status = 1
            continue
        for result in found:
            print(result, flush=True)
            results[result.name] = result.as_json()
    if options.json:
        print(json.dumps(results))
    return status


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Options, prog="python -m benchmarks")))
