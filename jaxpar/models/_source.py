"""The files of a pretrained model, at a local path or by name on the Hugging Face Hub."""

import json
import logging
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxpar._errors import InputError, import_extra
from jaxpar.models._config import Config
from jaxpar.storage import PathLike

_log = logging.getLogger("jaxpar")

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".tar")
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?")


class Source:
    """A folder, a file (whose neighbours then count too), or a hub name like `OWNER/MODEL` or `OWNER/MODEL@REVISION`.

    Attributes:
        path: None for a hub name.
    """

    def __init__(self, location: PathLike, revision: str | None = None) -> None:
        self._location = os.fspath(location) + (f"@{revision}" if revision else "")
        path = Path(location).expanduser()
        self.path = path if os.fspath(location) and path.exists() else None
        named = _HUB_NAME.fullmatch(self._location)
        if self.path and revision:
            raise InputError(f"{location} is a local path, which has no revisions. Leave the revision out.")
        if not self.path and (not named or self._location.endswith((*WEIGHT_SUFFIXES, ".npz"))):
            raise InputError(f"{location} doesn't exist. Give a file, a folder, or a hub name like OWNER/MODEL.")
        self._name: str = named[1] if named else ""
        self._revision: str | None = named[2] if named else None
        self._why_absent = ""

    def __str__(self) -> str:
        return self._location

    def find(self, name: str) -> Path | None:
        """The file `name`, or None if the model has none."""
        if self.path is None:
            return self._download(name)
        file = (self.path if self.path.is_dir() else self.path.parent) / name
        return file if file.is_file() else None

    def contents(self, *names: str) -> dict[str, bytes]:
        """The bytes of those of these files that it has. A glob finds files in a local folder only."""
        files = {name: self.find(name) for name in names if "*" not in name}
        for glob in (name for name in names if "*" in name and self.path):
            files |= {file.relative_to(str(self.path)).as_posix(): file for file in Path(str(self.path)).glob(glob)}
        return {name: file.read_bytes() for name, file in files.items() if file}

    def lacks(self, what: str, advice: str) -> InputError:
        return InputError(f"{self} has no {what}. {self._why_absent or advice}")

    def config(self, name: str = "config.json") -> Config:
        """One of its JSON files; empty if it is absent."""
        file = self.find(name)
        return Config(read_json(file) if file else {}, f"the {name} of {self}")

    def config_of(self, *model_types: str) -> Config:
        """Its config.json, which must be that of one of these kinds of model."""
        config = self.config()
        if not config.values:
            raise self.lacks("config.json", "Give a model's whole folder, or its hub name.")
        if (found := config.values.get("model_type")) not in model_types:
            raise InputError(f"The model_type of {self} is {found!r}, but {' or '.join(model_types)} is needed here.")
        return config

    def _download(self, name: str) -> Path | None:
        hub, offline = self._hub, self._offline
        try:
            return Path(hub.hf_hub_download(self._name, name, revision=self._revision, local_files_only=offline))
        except Exception as error:  # The client raises its own, its HTTP library's and the file system's errors.
            if offline:
                self._why_absent = "The hub can't be reached, so only the cached files were searched."
                return None
            is_unexplained = isinstance(error, FileNotFoundError)
            if isinstance(error, hub.errors.EntryNotFoundError) and not is_unexplained:
                return None
            if is_unexplained and _status(error.__cause__) in (403, 404):  # A mirror doesn't say what is absent.
                self._why_absent = "It is not a local path, so check its name and revision on the hub."
                return None
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{self} is not a local path, and its {name} can't be downloaded from the Hugging Face Hub. "
                f"Check the name and the network. The cause: {reason}"
            ) from None

    @cached_property
    def _hub(self) -> Any:
        return import_extra("huggingface_hub", "hub", f"{self} is not a local path, and downloading it")

    @cached_property
    def _offline(self) -> bool:
        """Whether the cache has the model and the hub is out of reach. The client would retry for each absent file."""
        hub, name, revision = self._hub, self._name, self._revision
        files = ("config.json", "model.safetensors", "tokenizer.json", "vocab.txt")
        if not any(isinstance(hub.try_to_load_from_cache(name, file, revision=revision), str) for file in files):
            return False
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(name, files[0], revision=revision))
        except Exception as error:
            if _status(error) != 404:
                _log.info("The hub can't be reached, so the cached copy of %s is used.", self)
                return True
        return False


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"Can't read {file}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{file} is not valid JSON: {error}.") from None
    return content if isinstance(content, dict) else {}


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
