"""`python -m jaxpar report`."""

from typing import Literal

import tyro

from jaxpar._errors import InputError
from jaxpar.report import GENERATOR, page, read_runs
from jaxpar.storage import Location


def report(
    runs: list[str], /, out: str | None = None, by: str | None = None, best: Literal["highest", "lowest"] | None = None
) -> int:
    """Writes a self-contained page about one run, or one that ranks and compares several.

    Args:
        runs: Run folders, or folders of runs.
        out: The page. By default report.html in a run's folder, or comparison.html in a folder of runs or else here.
        by: The metric that ranks several runs. By default the one that chose their best checkpoints, or the loss.
        best: Which value of it is the best. A well-known name, such as loss or accuracy, needs none.
    """
    if not runs:
        raise InputError("Name a run folder, a folder of runs, or several: python -m jaxpar report runs/a runs/b")
    sweep = read_runs(runs)
    if compares := sweep.is_folder or len(runs) > 1:
        sweep.rank(by, best == "highest" if best else None)
    out = out or f"{runs[0].rstrip('/')}/" * (len(runs) == 1) + ("comparison.html" if compares else "report.html")
    file, content = Location.of(out), page(sweep)
    try:
        if file.exists() and (file.names() or GENERATOR.encode() not in file.read()):
            raise InputError(f"{out} exists and is no report of jaxpar's, so it is left alone. Give another --out.")
        file.write(content)
    except OSError as error:
        raise InputError(f"Can't write {out}: {error.strerror or error}. Give another --out.") from None
    print(out)
    return 0


def main(arguments: list[str]) -> int:
    return tyro.cli(report, args=arguments, prog="python -m jaxpar report")
