"""Files of pretrained models, from a local path or by name from the Hugging Face Hub."""

import json
import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

import jaxpar
from experiments.shared.extras import require
from experiments.shared.text_files import read_text

_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
_FILE_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz")


def model_file(location: str, name: str) -> Path | None:
    """The file `name` of a model, or None if it has no such file.

    Args:
        location: A folder, a file (whose folder is then searched) or a hub name such as `timm/resnet18.a1_in1k`.
    """
    path = Path(location).expanduser()
    if path.exists():
        file = (path if path.is_dir() else path.parent) / name
        return file if file.is_file() else None
    if location.endswith(_FILE_SUFFIXES) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location):
        raise jaxpar.InputError(f"{location} doesn't exist. Give a safetensors file, or a hub name like OWNER/MODEL.")
    hub = require("huggingface_hub", extra="hub", purpose=f"{location} is not a local path, and downloading it")
    try:
        return Path(hub.hf_hub_download(location, name))
    except Exception as error:  # The client raises its own, its HTTP library's and the file system's errors.
        if isinstance(error, hub.errors.EntryNotFoundError) and not isinstance(error, FileNotFoundError):
            return None
        reason = str(error).strip().partition("\n")[0]
        raise jaxpar.InputError(
            f"{location} is not a local path, and its {name} can't be downloaded from the Hugging Face Hub. "
            f"Check the name and the network. The cause: {reason}"
        ) from None


def model_config(location: str, name: str = "config.json") -> dict[str, Any]:
    """A model's JSON file, or nothing if it has none."""
    file = model_file(location, name)
    try:
        config = json.loads(read_text(file)) if file else {}
    except json.JSONDecodeError as error:
        raise jaxpar.InputError(f"{file} is not valid JSON: {error}.") from None
    return config if isinstance(config, dict) else {}


def read_tensors(location: str) -> dict[str, np.ndarray]:
    """A model's floating-point tensors by name, as float32. Integer ones are only counters and positions."""
    path = Path(location).expanduser()
    file = path if path.is_file() else model_file(location, "model.safetensors")
    if file is None:
        raise jaxpar.InputError(f"{location} has no model.safetensors. Name the safetensors file itself.")
    try:
        stored = safetensors.deserialize(file.read_bytes())
    except OSError as error:
        raise jaxpar.InputError(f"Can't read {file}: {error.strerror}.") from None
    except safetensors.SafetensorError as error:
        raise jaxpar.InputError(
            f"{file} is damaged or not a safetensors file ({error}). PyTorch's own files can run code and are not "
            "read; convert one with safetensors.torch.save_file."
        ) from None
    return {
        name: np.frombuffer(tensor["data"], _FLOATS[tensor["dtype"]]).astype(np.float32).reshape(tensor["shape"])
        for name, tensor in sorted(stored)
        if tensor["dtype"] in _FLOATS
    }
