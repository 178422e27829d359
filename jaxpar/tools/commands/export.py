import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
import tyro

from jaxpar._errors import InputError
from jaxpar.runs import find_weights, read_config
from jaxpar.storage import SCHEMES

FORMAT_VERSION = 1

_TYPES = {"bool": "BOOL", "bfloat16": "BF16", "complex64": "C64", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
_TYPES |= {f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("float", "int", "uint") for bits in (8, 16, 32, 64)}
_OTHER_FORMATS = (".onnx", ".pth", ".pt", ".bin", ".ckpt", ".tar", ".npz", ".h5", ".keras", ".pb", ".tflite", ".pkl")

Flag = Annotated[bool, tyro.conf.FlagCreatePairsOff]


def export(run: str, file: Path, /, checkpoint: str | None = None, ema: Flag = False, overwrite: Flag = False) -> int:
    """Writes a checkpoint's weights and batch statistics as safetensors, named like blocks/0/conv/kernel.

    Args:
        run: The run folder.
        file: The file to write, such as model.safetensors.
        checkpoint: best, latest or a step. By default the best if any was scored, else the latest.
        ema: Export the moving average of the weights.
        overwrite: Replace the file if it exists.
    """
    if file.as_posix().startswith(tuple(f"{scheme}:/" for scheme in SCHEMES)):
        raise InputError(f"export writes to a disk. Name a file such as {file.name}, and copy that to the bucket.")
    if file.is_dir():
        raise InputError(f"{file} is a folder. Name the file, such as {file / 'model.safetensors'}.")
    if file.suffix.lower() in _OTHER_FORMATS:
        raise InputError(
            f"export writes safetensors, not {file.suffix}: name the file {file.with_suffix('.safetensors')}. For "
            "PyTorch's names and shapes, use `python -m experiments NAME export --out RUN --to PATH` or "
            "jaxpar.models.save. docs/models.md shows the way on from there to .pth and ONNX."
        )
    if file.exists() and not overwrite:
        raise InputError(f"{file} exists. Name another file, or give --overwrite.")
    step, described, arrays = find_weights(run, checkpoint, ema=ema)
    metadata = {"producer": "jaxpar", "format_version": str(FORMAT_VERSION), "step": str(step), "ema": str(ema).lower()}
    if (own := read_config(run).get("metadata")) is not None:  # An experiment rebuilds its model from this.
        metadata["metadata"] = json.dumps(own)
    partial = file.with_name(f".{file.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as opened:
            opened.write(_header(described, metadata))
            for _, array in arrays:
                opened.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        partial.replace(file)
    except OSError as error:
        raise InputError(f"Can't write {file}: {error.strerror}.") from None
    finally:
        if partial.exists():
            partial.unlink()
    print(f"{file}: {len(described)} arrays from step {step}")
    return 0


def _header(described: Mapping[str, Mapping[str, Any]], metadata: dict[str, str]) -> bytes:
    """The start of a safetensors file. The format's own library would need all arrays in memory together."""
    entries: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, info in described.items():
        if info["dtype"] not in _TYPES:
            raise InputError(f"{name} is {info['dtype']}, which safetensors can't hold. Use jaxpar.load_weights.")
        start, end = end, end + math.prod(info["shape"]) * jnp.dtype(info["dtype"]).itemsize
        entries[name] = {"dtype": _TYPES[info["dtype"]], "shape": info["shape"], "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def main(arguments: list[str]) -> int:
    return tyro.cli(export, args=arguments, prog="python -m jaxpar export")
