from typing import Annotated

import tyro

from jaxpar.report import Record, RunSummary, describe_time, read_records, split_metrics, summary
from jaxpar.storage import Location, strict_json

_SHOWN = ("batch_size", "seed", "data_length", "devices", "processes", "strategy", "precision")


def inspect(run: str, /, json: Annotated[bool, tyro.conf.FlagCreatePairsOff] = False) -> int:
    """Lists a run's checkpoints and metrics. It changes nothing.

    Args:
        run: The run folder.
        json: Print all settings, the checkpoints and the history as one line of JSON.
    """
    found = RunSummary.read(run)
    has_results = bool(found.overview.last_result)
    history = (x for x in read_records(Location.of(run)) if x["kind"] != "train" or not has_results)
    if json:
        checkpoints = [
            {"step": step, "score": score and {score.metric: score.value}, "best": found.best_steps[:1] == [step]}
            for step, score in found.checkpoints.items()
        ]
        print(strict_json({"settings": found.settings, "checkpoints": checkpoints, "history": list(history)}))
        return 0
    print(f"{run}: {', '.join(f'{name} {found.settings.get(name)}' for name in _SHOWN)}")
    print("\nCheckpoints" if found.checkpoints else "\nNo checkpoints")
    for step, score in found.checkpoints.items():
        roles = " (best)" * (found.best_steps[:1] == [step]) + " (latest)" * (step == max(found.checkpoints))
        print(f"  step {step:<8}{f'{score.metric} {score.value:.4g}' if score else 'not scored'}{roles}")
    print("\nMetrics" if found.last else "\nNo metrics")
    for record in history:
        print(f"  step {record['step']:<8}{_line(record)}")
    if found.seconds:
        print(f"\nThe latest fit took {describe_time(found.seconds)}")
    return 0


def _line(record: Record) -> str:
    values = {name: x if isinstance(x, int | float) else float("nan") for name, x in split_metrics(record)[0].items()}
    return f"epoch {record.get('epoch', '?')!s:<5}{summary(values)}"


def main(arguments: list[str]) -> int:
    return tyro.cli(inspect, args=arguments, prog="python -m jaxpar inspect")
