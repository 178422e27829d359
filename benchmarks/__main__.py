"""`python -m benchmarks`: each benchmark in a process of its own, since device counts are fixed once JAX starts."""

import importlib
import json
import multiprocessing
import pkgutil
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass

import tyro

import benchmarks
from benchmarks.timing import Comparison

_NAMES = [
    m.name for m in pkgutil.iter_modules(benchmarks.__path__) if not m.ispkg and m.name not in ("__main__", "timing")
]


@dataclass(frozen=True)
class Options:
    """Times jaxpar against its peers, interleaved in one run, and prints the medians."""

    only: str | None = None
    """Run just this benchmark."""
    rounds: int = 9
    """How often each contender is timed."""
    json: bool = False
    """Make the last line of standard output the ratios and rates, as JSON."""


def _describe(comparison: Comparison) -> str:
    target = "" if comparison.target is None else f", target {comparison.target:g}"
    ratios = comparison.ratios
    lines = [f"{comparison.name}: ratio {comparison.ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f}){target}"]
    for contender, rates in comparison.rates.items():
        spread = f"{min(rates):,.1f} to {max(rates):,.1f}"
        start = f"first run +{comparison.compile_seconds[contender]:.1f} s"
        lines.append(f"  {contender:<14}{statistics.median(rates):>12,.1f} {comparison.unit} ({spread}), {start}")
    return "\n".join(lines)


def main(options: Options) -> int:
    if options.only not in (None, *_NAMES) or options.rounds < 1:
        print(f"error: --only takes one of {', '.join(_NAMES)}, and --rounds at least 1.", file=sys.stderr)
        return 2
    results, status = {}, 0
    for name in [options.only] if options.only else _NAMES:
        try:
            run = importlib.import_module(f"benchmarks.{name}").run
            with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
                comparisons = process.submit(run, options.rounds).result()
        except ModuleNotFoundError as error:
            print(f"{name}: not run, because its peer needs `pip install {error.name}`.", file=sys.stderr)
            status = 1
            continue
        for comparison in comparisons:
            print(_describe(comparison), flush=True)
            results[comparison.name] = {"ratio": comparison.ratio, **asdict(comparison)}
    if options.json:
        print(json.dumps(results))
    return status


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Options, prog="python -m benchmarks")))
