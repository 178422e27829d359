"""The folder that a generator of data writes into."""

import sys
from pathlib import Path


def make_empty_folder(folder: Path) -> None:
    """Ends the program, as for bad input, if the folder holds anything or can't be made."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        fault = any(folder.iterdir()) and "it is not an empty folder"
    except OSError as error:
        fault = str(error.strerror)
    if fault:
        print(f"error: Can't write to {folder}: {fault}. Give a new folder.", file=sys.stderr)
        raise SystemExit(2)
