"""Where `export --to` writes: a folder, or one safetensors file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import jaxpar

_OTHER_FORMATS = (".onnx", ".pth", ".pt", ".bin", ".ckpt", ".tar", ".npz", ".h5", ".tflite", ".pdparams")


class Export:
    """What an experiment's `export` method writes to. `is_file` tells whether `--to` names a safetensors file."""

    def __init__(self, to: str, overwrite: bool, description: Mapping[str, Any]) -> None:
        """`description` goes into a file's header, so that `--weights` finds the model's settings and facts there."""
        self.path, self._description = Path(to).expanduser(), description
        self.is_file = self.path.suffix == ".safetensors"
        if self.path.suffix.lower() in _OTHER_FORMATS:
            raise jaxpar.InputError(
                f"export writes a folder or a .safetensors file, not {self.path.suffix}. PyTorch reads either, and "
                "docs/models.md shows the way on from there to .pth and ONNX."
            )
        taken = any(self.path.iterdir()) if self.path.is_dir() else self.path.exists()
        if taken and not overwrite:
            raise jaxpar.InputError(f"{to} exists. Give another --to, or --overwrite.")

    @property
    def folder(self) -> Path:
        """The folder for a model that one file can't hold."""
        if self.is_file:
            raise jaxpar.InputError(f"The model comes with a config and a tokenizer. Give a folder, not {self.path}.")
        return self.path

    def write(self, tensors: Mapping[str, np.ndarray], layout: str | None = None, **facts: Any) -> None:
        """Writes the file, or `model.safetensors` in the folder.

        Args:
            layout: The original whose names the tensors have; None for our own.
            facts: For the header, beside the run's.
        """
        file = self.path if self.is_file else self.path / "model.safetensors"
        description = {**self._description, "facts": self._description["facts"] | facts}
        header = {"producer": "jaxpar", "format_version": "1", "metadata": json.dumps(description)}
        header |= {"layout": layout, "format": "pt"} if layout else {}
        jaxpar.models.write_weights(file, tensors, metadata=header)
