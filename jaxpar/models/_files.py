"""A pretrained model's files, at a local path or on the Hugging Face Hub, and reading and writing its weights."""

import json
import logging
import math
import mmap
import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxpar._errors import InputError, import_extra, shorten
from jaxpar._host import MappedFile, release_pages
from jaxpar.models._config import Config
from jaxpar.models._pickles import Refused, explaining, read_torch_file
from jaxpar.storage import Location, PathLike

_log = logging.getLogger("jaxpar")

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".tar")
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?")
_TYPES = {"bool": "BOOL", "bfloat16": "BF16", "complex64": "C64", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
_TYPES |= {f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("float", "int", "uint") for bits in (8, 16, 32, 64)}
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_WRAPPED = re.compile(r"(module\.|_orig_mod\.)*")  # By DistributedDataParallel and by torch.compile.


class Source:
    """A folder, a file with its neighbours, or a name like `OWNER/MODEL@REVISION` on the hub, whose `path` is None."""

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

    @property
    def address(self) -> tuple[str, str | None]:
        """Its absolute path or its hub name, and its revision."""
        return (str(self.path.absolute()), None) if self.path else (self._name, self._revision)

    def find(self, name: str) -> Path | None:
        """The file `name`, or None if the model has none."""
        if self.path is None:
            return self._download(name)
        file = (self.path if self.path.is_dir() else self.path.parent) / name
        return file if file.is_file() else None

    def or_base(self, file: str) -> "Source":
        """The model that it belongs to, if it is a PEFT adapter and lacks this file. Otherwise it is itself."""
        if self.find(file) or not (adapter := self.config(ADAPTER_CONFIG)).values:
            return self
        if not (name := adapter.get("base_model_name_or_path", "")):
            raise InputError(f"{adapter.place} names no model. Give it as jaxpar.models.load(adapter, base=...).")
        return Source(name, None if Path(name).exists() else adapter.get("revision", ""))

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
    with explaining(file, "valid JSON object"):
        return dict(json.loads(file.read_bytes()))


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def read_weights(path: PathLike) -> dict[str, np.ndarray]:
    """A dict of NumPy arrays with the names, shapes and types that PyTorch gave them. No code in the file is run.

    A checkpoint's wrapper, such as `state_dict` or `model_state_dict`, and the prefix `module.` are taken off.

    Args:
        path: A safetensors file or one from `torch.save`, the index of a sharded model, a folder, or a hub name.
    """
    return weights_of(Source(path))


def weights_of(source: Source, *, mapped: bool = False) -> dict[str, np.ndarray]:
    """With `mapped`, the tensors of a safetensors file are read-only views of it, which are read when they are used."""
    file = _weights_file(source)
    arrays = _shards(source, file, mapped) if file.suffix == ".json" else _read(file, mapped)
    if not arrays:
        raise InputError(f"{file} holds no named tensors. Save the model's state_dict().")
    prefix = min((match[0] for name in arrays if (match := _WRAPPED.match(name))), key=len)
    is_common = all(name.startswith(prefix) for name in arrays)
    return {name.removeprefix(prefix * is_common): array for name, array in arrays.items()}


def _weights_file(source: Source) -> Path:
    if source.path and not source.path.is_dir():
        return source.path
    if usual := next(filter(None, map(source.find, WEIGHT_FILES)), None):
        return usual
    others = sorted(file for file in source.path.iterdir() if file.suffix in WEIGHT_SUFFIXES) if source.path else []
    if len(others) == 1 and not re.search(r"-\d+-of-\d+", others[0].name):
        return others[0]
    advice = f"Name one of {shorten(file.name for file in others)}." if others else "Name the file of its weights."
    raise source.lacks("model.safetensors or pytorch_model.bin", advice)


def _shards(source: Source, index: Path, mapped: bool) -> dict[str, np.ndarray]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(n, str) and n == Path(n).name for n in places.values()):
        raise InputError(f"{index} is no index of shards, whose weight_map names a file beside it for each tensor.")
    arrays: dict[str, np.ndarray] = {}
    for name in dict.fromkeys(places.values()):
        file = source.find(name)
        if file is None:
            raise source.lacks(f"{name}, which its index lists", "Download it again.")
        arrays |= {key: array for key, array in _read(file, mapped).items() if places.get(key, name) == name}
    if missing := [key for key in places if key not in arrays]:
        raise InputError(
            f"The shards of {source} lack {shorten(missing, 3)}, which its index lists. Download it again."
        )
    return arrays


def _read(file: Path, mapped: bool) -> dict[str, np.ndarray]:
    with explaining(file, "weights that can be read"), file.open("rb") as opened:
        start = opened.read(16)
        if start.startswith(b"version https:"):
            raise Refused("is only Git LFS's pointer to the weights. Run: git lfs pull")
        if start[7:9] != b"\0{":  # Safetensors start with the length of a JSON object.
            return read_torch_file(file)
        with safetensors.safe_open(file, "numpy") as checked:  # The library can't give views, but it checks the header.
            names = sorted(checked.keys())
        content, end = MappedFile(opened.fileno(), 0, access=mmap.ACCESS_READ), 8 + int.from_bytes(start[:8], "little")
        header, types = json.loads(content[8:end]), {code: name for name, code in _TYPES.items()}

        def tensor(entry: dict[str, Any]) -> np.ndarray:
            view = np.ndarray(entry["shape"], jnp.dtype(types[entry["dtype"]]), content, end + entry["data_offsets"][0])
            release_pages(view)
            return view if mapped else view.copy()

        return {name: tensor(header[name]) for name in names}


def write_weights(
    file: PathLike,
    tensors: Mapping[str, Any],
    *,
    metadata: Mapping[str, str] | None = None,
    values: Iterable[tuple[str, Any]] | None = None,
) -> None:
    """Writes a safetensors file, on a disk or in a bucket. It replaces an earlier one only once it is whole.

    Args:
        tensors: NumPy or JAX arrays by name. Each keeps its type, bfloat16 too.
        metadata: Texts for the file's header. transformers expects `{"format": "pt"}`.
        values: For weights that don't fit in memory together: yields each name with its array, in any order. `tensors`
            then gives only the shapes and types, as `jax.ShapeDtypeStruct` does.
    """
    if not all(isinstance(text, str) for pair in (metadata or {}).items() for text in pair):
        raise InputError(f"The metadata of {file} may hold only strings. Turn other values into JSON.")
    entries, end = {}, 0
    # With the widest types first, each tensor starts at a multiple of its element's size, which PyTorch needs.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        if tensor.dtype.name not in _TYPES:
            raise InputError(f"{name} is {tensor.dtype}, which safetensors can't hold. Cast it, or leave it out.")
        start, end = end, end + math.prod(tensor.shape) * tensor.dtype.itemsize
        entries[name] = {"dtype": _TYPES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": (start, end)}
    header = json.dumps({"__metadata__": dict(metadata or {})} | entries).encode()
    header += b" " * (-len(header) % 8)
    try:
        with Location.of(file).replacing() as draft, draft.open("wb") as opened:
            opened.write(len(header).to_bytes(8, "little") + header)
            for name, value in tensors.items() if values is None else values:
                array, entry = np.asarray(value), entries.pop(name, {})
                if (_TYPES.get(array.dtype.name), array.shape) != (entry.get("dtype"), entry.get("shape")):
                    raise InputError(f"The values for {file} have a {name} that `tensors` doesn't describe.")
                opened.seek(8 + len(header) + entry["data_offsets"][0])
                opened.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view("u1").data)
            if entries:
                raise InputError(f"The values for {file} lack {shorten(entries, 3)}.")
    except OSError as error:
        raise InputError(f"Can't write {file}: {error.strerror or error}.") from None
