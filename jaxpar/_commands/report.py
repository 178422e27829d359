from pathlib import Path

import tyro

from jaxpar._errors import InputError
from jaxpar._files._writing import write_atomically
from jaxpar.report._page import GENERATOR, page


def report(runs: list[Path], /, out: Path | None = None) -> int:
    """Writes a self-contained page about one run, or one that compares several.

    Args:
        runs: Run folders.
        out: The page. By default report.html in a single run's folder, else comparison.html.
    """
    if not runs:
        raise InputError("Name a run folder, or several to compare: python -m jaxpar report runs/a runs/b")
    out = out or (runs[0] / "report.html" if len(runs) == 1 else Path("comparison.html"))
    if out.exists() and not (out.is_file() and GENERATOR.encode() in out.read_bytes()):
        raise InputError(f"{out} exists and is no report of jaxpar's, so it is left alone. Give another --out.")
    try:
        write_atomically(out, page(runs))
    except OSError as error:
        raise InputError(f"Can't write {out}: {error.strerror}. Give another --out.") from None
    print(out)
    return 0


def main(arguments: list[str]) -> int:
    return tyro.cli(report, args=arguments, prog="python -m jaxpar report")
