import os
from pathlib import Path
from typing import Annotated

import numpy as np
import safetensors
import safetensors.numpy
import tyro

from jaxpar._errors import InputError
from jaxpar.checkpoint._weights import read_weights

FORMAT_VERSION = 1

Flag = Annotated[bool, tyro.conf.FlagCreatePairsOff]


def export(run: Path, file: Path, /, checkpoint: str | None = None, ema: Flag = False, overwrite: Flag = False) -> int:
    """Writes a checkpoint's weights and batch statistics as safetensors, named like blocks/0/conv/kernel.

    Args:
        run: The run folder.
        file: The file to write, such as model.safetensors.
        checkpoint: best, latest or a step. By default the best if any was scored, else the latest.
        ema: Export the moving average of the weights.
        overwrite: Replace the file if it exists.
    """
    if file.is_dir():
        raise InputError(f"{file} is a folder. Name the file, such as {file / 'model.safetensors'}.")
    if file.exists() and not overwrite:
        raise InputError(f"{file} exists. Name another file, or give --overwrite.")
    step, weights = read_weights(run, checkpoint, ema=ema)
    metadata = {"producer": "jaxpar", "format_version": str(FORMAT_VERSION), "step": str(step), "ema": str(ema).lower()}
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        content = safetensors.numpy.save({name: np.array(w, order="C") for name, w in weights.items()}, metadata)
        partial.write_bytes(content)
        partial.replace(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Can't write {file}: {getattr(error, 'strerror', error)}.") from None
    finally:
        if partial.exists():
            partial.unlink()
    print(f"{file}: {len(weights)} arrays from step {step}")
    return 0


def main(arguments: list[str]) -> int:
    return tyro.cli(export, args=arguments, prog="python -m jaxpar export")
