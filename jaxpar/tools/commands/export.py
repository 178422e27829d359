"""`python -m jaxpar export` writes a checkpoint's weights as one safetensors file."""

import json
from pathlib import Path
from typing import Annotated

import jax
import tyro

from jaxpar._errors import InputError
from jaxpar.models import write_weights
from jaxpar.runs import find_weights, read_config
from jaxpar.storage import Location

FORMAT_VERSION = 1

_OTHER_FORMATS = (".onnx", ".pth", ".pt", ".bin", ".ckpt", ".tar", ".npz", ".h5", ".keras", ".pb", ".tflite", ".pkl")

Flag = Annotated[bool, tyro.conf.FlagCreatePairsOff]


def export(
    run: str,
    file: str,
    /,
    checkpoint: str | None = None,
    ema: Flag = False,
    no_ema: Flag = False,
    overwrite: Flag = False,
) -> int:
    """Writes a checkpoint's weights and batch statistics as safetensors, named like blocks/0/conv/kernel.

    Args:
        run: The run folder.
        file: The file to write, such as model.safetensors. It may be in a bucket.
        checkpoint: best, latest or a step. By default the best if any was scored, else the latest.
        ema: Export the moving average of the weights. That is the default for the best checkpoint, if its score is
            the average's.
        no_ema: Export the weights themselves, whatever was scored.
        overwrite: Replace the file if it exists.
    """
    target, name = Location.of(file), Path(file)
    if ema and no_ema:
        raise InputError("Give either --ema or --no-ema.")
    if name.is_dir() or target.names():
        raise InputError(f"{file} is a folder. Name the file, such as {target / 'model.safetensors'}.")
    if name.suffix.lower() in _OTHER_FORMATS:
        raise InputError(
            f"export writes safetensors, not {name.suffix}: name the file {name.stem}.safetensors. For "
            "PyTorch's names and shapes, use `python -m experiments NAME export --out RUN --to PATH` or "
            "jaxpar.models.save. docs/models.md shows the way on from there to .pth and ONNX."
        )
    if target.exists() and not overwrite:
        raise InputError(f"{file} exists. Name another file, or give --overwrite.")
    step, averaged, described, arrays = find_weights(run, checkpoint, ema=ema if ema or no_ema else None)
    metadata = {"producer": "jaxpar", "format_version": str(FORMAT_VERSION), "step": str(step)}
    metadata["ema"] = str(averaged).lower()
    if (own := read_config(run).get("metadata")) is not None:  # An experiment rebuilds its model from this.
        metadata["metadata"] = json.dumps(own)
    shapes = {key: jax.ShapeDtypeStruct(tuple(info["shape"]), info["dtype"]) for key, info in described.items()}
    write_weights(file, shapes, metadata=metadata, values=arrays)
    print(f"{file}: {len(described)} arrays from step {step}{', the moving average of the weights' * averaged}")
    return 0


def main(arguments: list[str]) -> int:
    return tyro.cli(export, args=arguments, prog="python -m jaxpar export")
