"""`python -m jaxpar inspect`."""

from typing import Annotated, Literal

import tyro

from jaxpar.report import RunSummary, Sweep, cell_text, describe_time, read_records, read_runs, summary
from jaxpar.storage import strict_json

_SHOWN = ("batch_size", "seed", "data_length", "devices", "processes", "strategy", "precision")


def inspect(
    run: str,
    /,
    by: str | None = None,
    best: Literal["highest", "lowest"] | None = None,
    json: Annotated[bool, tyro.conf.FlagCreatePairsOff] = False,
) -> int:
    """Lists a run's checkpoints and metrics, or ranks the runs in a folder. It changes nothing.

    Args:
        run: A run folder, or a folder of runs.
        by: The metric that ranks several runs. By default the one that chose their best checkpoints, or the loss.
        best: Which value of it is the best. A well-known name, such as loss or accuracy, needs none.
        json: Print one line of JSON: a run's settings, checkpoints and history, or the ranking.
    """
    sweep = read_runs([run])
    if sweep.is_folder:
        sweep.rank(by, best == "highest" if best else None)
        ranking = {"metric": sweep.metric, "higher_is_better": sweep.higher_is_better, "runs": sweep.rows()}
        print(strict_json(ranking) if json else _ranking(sweep))
    else:
        _show_run(run, *sweep.runs.values(), as_json=json)
    return 0


def _ranking(sweep: Sweep) -> str:
    rows = [[repr(x)[1:-1] if not x.isprintable() else x for x in map(cell_text, row)] for row in sweep.table()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join([sweep.describe(), "", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)])


def _show_run(name: str, run: RunSummary, *, as_json: bool) -> None:
    # Where no epoch has ended and nothing was validated, the logged intervals are all that there is to show.
    results = run.overview.series["epoch"].get("loss", {"points": []})["points"]
    has_results = run.last.get("kind") in ("epoch", "eval") or len(results) > 1
    history = (record for record in read_records(run.folder) if record["kind"] != "train" or not has_results)
    if as_json:
        checkpoints = [
            {"step": step, "score": score and {score.metric: score.value}, "best": "best" in run.roles(step)}
            for step, score in run.checkpoints.items()
        ]
        print(strict_json({"settings": run.settings, "checkpoints": checkpoints, "history": list(history)}))
        return
    shown = [*_SHOWN, *(key for key in run.settings if key.endswith((".name", ".learning_rate")))]
    print(f"{name}: {', '.join(f'{key} {run.settings.get(key)}' for key in shown)}", *run.changes, sep="\n")
    print("\nCheckpoints" if run.checkpoints else "\nNo checkpoints")
    for step in run.checkpoints:
        print(f"  step {step:<8}{run.describe_score(step)}{''.join(f' ({role})' for role in run.roles(step))}")
    print("\nMetrics" if run.overview.last else "\nNo metrics")
    for record in history:
        is_own = record["kind"] == "log"
        place = "logged" if is_own else f"epoch {record.get('epoch', '?')}"
        print(f"  step {record['step']:<8}{place:<11}{summary(record, is_own=is_own)}")
    if run.seconds:
        print(f"\nThe latest fit took {describe_time(run.seconds)}")


def main(arguments: list[str]) -> int:
    return tyro.cli(inspect, args=arguments, prog="python -m jaxpar inspect")
