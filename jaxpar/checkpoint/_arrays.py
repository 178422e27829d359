"""Named arrays to and from Orbax."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from jaxpar.parallel._strategy import place

_SUBFOLDER = "arrays"
_WIDE = ("float64", "int64", "uint64", "complex128")


def describe(arrays: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: {"shape": list(array.shape), "dtype": str(array.dtype)} for name, array in arrays.items()}


def _key(name: str) -> str:
    """Orbax makes paths of its keys, so names get dots for slashes."""
    return name.replace("%", "%25").replace(".", "%2E").replace("/", ".")


def start_writing(checkpoint: Path, arrays: Mapping[str, jax.Array]) -> Any:
    """Returns once the arrays may be donated; `.result()` waits for the disk."""
    context = ocp.Context()
    # Sharing a replicated array's write among its devices would compile one slice for every shape and device.
    context.array.saving.use_replica_parallel = False
    with context:
        return ocp.save_async(checkpoint / _SUBFOLDER, {_key(name): x for name, x in arrays.items() if x.size})


def read(checkpoint: Path, wanted: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Loads the named arrays with the types and shardings of those in `wanted`."""
    if any(x.dtype.name in _WIDE for x in wanted.values()):
        # Orbax makes its arrays in other threads, outside the trainer's float64 scope, which would narrow them.
        on_host = read_alone(checkpoint, describe(wanted))
        return {name: place(on_host[name].astype(x.dtype), x.sharding) for name, x in wanted.items()}
    abstract = {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for name, x in wanted.items()}
    return {**wanted, **_load(checkpoint, abstract, ocp.Context())}


def read_alone(checkpoint: Path, described: Mapping[str, Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """Loads arrays into this process's memory, without waiting for any other process."""
    empty = {name: np.empty(info["shape"], jax.numpy.dtype(info["dtype"])) for name, info in described.items()}
    context = ocp.Context()
    context.multiprocessing.primary_host = jax.process_index()
    context.multiprocessing.active_processes = {jax.process_index()}
    return empty | _load(checkpoint, empty, context)


def _load(checkpoint: Path, abstract: Mapping[str, Any], context: Any) -> dict[str, Any]:
    names = [name for name, array in abstract.items() if array.size]  # Orbax stores no empty array.
    context.pytree.loading.partial_load = True
    with context:
        loaded = ocp.load(checkpoint / _SUBFOLDER, {_key(name): abstract[name] for name in names})
    return {name: loaded[_key(name)] for name in names}
