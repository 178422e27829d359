"""A run folder's `config.json`, and the rules that keep one run from writing over another."""

import contextlib
import importlib.metadata
import platform
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jaxpar
from jaxpar import cluster
from jaxpar._errors import InputError, shorten
from jaxpar._files._writing import PathLike, strict_json
from jaxpar._trees import shape_differences
from jaxpar.checkpoint._catalog import Catalog
from jaxpar.checkpoint._location import Location
from jaxpar.cluster._group import on_first_rank

FORMAT_VERSION = 1
_CONFIG = "config.json"
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_IDENTITY = {
    "data_length": "data length",
    "batch_size": "batch size",
    "seed": "seed",
    "epoch_steps": "number of steps in the first epoch (drop_last or sampler)",
}


def read_config(run: PathLike | Location) -> dict[str, Any]:
    """A run's `config.json`: its `"settings"`, `"model"` shapes, `"versions"`, and the trainer's `"metadata"`."""
    folder = Location.of(run)
    if not (folder / _CONFIG).exists():
        cause = f"has no {_CONFIG}" if folder.exists() else "doesn't exist"
        raise InputError(f"The run folder {run} {cause}. Name the folder that a training wrote to.")
    return (folder / _CONFIG).read_versioned(FORMAT_VERSION)


def check_same_run(
    run: Location, settings: Mapping[str, Any], model: Mapping[str, Any], retired: Sequence[str]
) -> None:
    """Refuses a folder that holds another run. Settings that aren't known yet aren't compared."""
    has_results = bool(Catalog(run).steps()) or (run / "metrics.jsonl").has_content()
    if not (run / _CONFIG).exists():
        if has_results:
            raise InputError(f"{run} holds checkpoints or metrics but no {_CONFIG}. Restore it, or use another folder.")
        return
    saved = read_config(run)
    if not has_results:  # A first attempt that failed at once leaves nothing to protect.
        return
    differences = [
        f"another {label} ({saved['settings'][key]} in the run, {settings[key]} here)"
        for key, label in _IDENTITY.items()
        if key in settings and saved["settings"][key] != settings[key]
    ]
    files, earlier = settings.get("files", {}), saved["settings"].get("files", {})
    if "data_length" in settings and (changed := [n for n in earlier | files if earlier.get(n) != files.get(n)]):
        differences.append(f"other data (a change in {shorten(changed)})")
    stored = {name: shape for name, shape in saved["model"].items() if name in model or name not in retired}
    if shapes := shape_differences(stored, model):
        differences.append(f"another model ({shorten(shapes, 3, '; ')})")
    if differences:
        raise InputError(
            f"The run in {run} was made with {' and '.join(differences)}. "
            "Go back to its settings to continue it, or use another folder."
        )


def versions() -> dict[str, str]:
    installed = {package: importlib.metadata.version(package) for package in _PACKAGES}
    return {"jaxpar": jaxpar.__version__, "python": platform.python_version(), **installed}


def write_config(run: Location, settings: Mapping[str, Any], model: Mapping[str, Any], metadata: Any) -> None:
    if metadata is None and (run / _CONFIG).exists():
        metadata = read_config(run)["metadata"]
    config = {"format_version": FORMAT_VERSION, "settings": settings, "metadata": metadata, "versions": versions()}
    (run / _CONFIG).write(strict_json({**config, "model": model}, indent=2) + "\n")


@contextlib.contextmanager
def writing(folder: Location) -> Iterator[None]:
    """On all hosts: holds the folder's lock, after making sure that all of them see the same folder."""
    with contextlib.ExitStack() as held:
        on_first_rank(lambda: held.enter_context(folder.locked()))
        if cluster.world_size() > 1:
            _check_shared(folder)
        yield


def _check_shared(folder: Location) -> None:
    probe = folder / cluster.broadcast(f".probe-{uuid.uuid4().hex}")
    on_first_rank(lambda: probe.append(b""))
    with contextlib.suppress(OSError):
        folder.names()  # Makes NFS drop its cached view of the folder.
    blind = [rank for rank, sees in enumerate(cluster.gather(probe.exists())) if not sees]
    on_first_rank(probe.delete)
    if blind:
        raise InputError(
            f"The folder {folder} isn't shared: rank {shorten(blind)} can't see a file that rank 0 wrote there. "
            "Use a folder on a file system that all hosts mount."
        )
