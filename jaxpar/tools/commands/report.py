import tyro

from jaxpar._errors import InputError
from jaxpar.report import GENERATOR, page, read_runs
from jaxpar.storage import Location


def report(runs: list[str], /, out: str | None = None) -> int:
    """Writes a self-contained page about one run, or one that compares several.

    Args:
        runs: Run folders.
        out: The page. By default report.html in a single run's folder, else comparison.html.
    """
    if not runs:
        raise InputError("Name a run folder, or several to compare: python -m jaxpar report runs/a runs/b")
    out = out or (f"{runs[0].rstrip('/')}/report.html" if len(runs) == 1 else "comparison.html")
    file, content = Location.of(out), page(read_runs(runs))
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
