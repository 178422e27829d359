"""Named arrays to and from Orbax."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore
from orbax.checkpoint import v1 as ocp

from jaxpar._backend._private import private_names_of
from jaxpar.parallel._placement import place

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
    with context, _without_orbaxs_path_check():
        return ocp.save_async(checkpoint / _SUBFOLDER, {_key(name): x for name, x in arrays.items() if x.size})


@contextlib.contextmanager
def _without_orbaxs_path_check() -> Iterator[None]:
    """Its collective needs as many devices on each host. The hosts have compared the run's path already."""
    if len(set(Counter(device.process_index for device in jax.devices()).values())) == 1:
        yield
        return
    with private_names_of("orbax-checkpoint"):
        from orbax.checkpoint.experimental.v1._src.saving import execution

        check = execution._check_directory_consistency
    execution._check_directory_consistency = lambda directory: None
    try:
        yield
    finally:
        execution._check_directory_consistency = check


def read(checkpoint: Path, wanted: Mapping[str, Any]) -> dict[str, jax.Array]:
    """Loads the named arrays with the types and shardings of those in `wanted`."""
    if any(x.dtype.name in _WIDE for x in wanted.values()):
        # Orbax makes its arrays in other threads, outside the trainer's float64 scope, which would narrow them.
        on_host = reader(checkpoint, describe(wanted))
        return {name: place(on_host(name), x.sharding, x.dtype) for name, x in wanted.items()}
    stored = {name: x for name, x in wanted.items() if x.size}  # Orbax stores no empty array.
    abstract = {_key(name): jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for name, x in stored.items()}
    context = ocp.Context()
    context.pytree.loading.partial_load = True
    with context:
        loaded = ocp.load(checkpoint / _SUBFOLDER, abstract)
    return {
        name: loaded[_key(name)] if x.size else place(np.empty(x.shape, x.dtype), x.sharding)
        for name, x in wanted.items()
    }


def reader(checkpoint: Path, described: Mapping[str, Mapping[str, Any]]) -> Callable[[str], np.ndarray]:
    """Loads one array at a time into this process's memory, without the other processes.

    It reads Orbax's files with TensorStore. Orbax names its barriers by counting loads and saves, so after a load on
    one host alone, the hosts would wait at different barriers in the next save.
    """
    folder = {"driver": "file", "path": f"{checkpoint / _SUBFOLDER / 'state'}/"}
    database = tensorstore.KvStore.open({"driver": "ocdbt", "base": folder}).result()

    def read_one(name: str) -> np.ndarray:
        if not all(described[name]["shape"]):
            return np.empty(described[name]["shape"], jnp.dtype(described[name]["dtype"]))
        array = tensorstore.open({"driver": "zarr3"}, kvstore=database / f"{_key(name)}/", read=True).result()
        return array.read().result()

    return read_one
