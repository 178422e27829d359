"""One host's share of the arrays, written by Orbax with no word to any other host.

Hosts may share no disk, and Orbax can't write to S3, so each host makes an Orbax checkpoint of its own. An array that
is split over hosts is cut into pieces, named `NAME#NUMBER`; any other is written whole, by the first host.
"""

import asyncio
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore

from jaxpar._internals import private_names_of
from jaxpar.storage import OnDisk, crc32

Box = tuple[tuple[int, ...], tuple[int, ...]]
"""Where a part of an array starts and stops."""
Piece = tuple[int, tuple[int, ...], tuple[int, ...]]
"""The host that writes it, and where it starts and stops in the array."""

# A file is held in memory on its way to and from a bucket, and a chunk is the least that can be read.
_FILE_BYTES, _CHUNK_BYTES = 64 << 20, 32 << 20


def describe(arrays: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: {"shape": list(array.shape), "dtype": str(array.dtype)} for name, array in arrays.items()}


def key_of(name: str, piece: int | None = None) -> str:
    """Orbax makes paths of its keys, so names get dots for slashes."""
    return name.replace("%", "%25").replace(".", "%2E").replace("/", ".") + ("" if piece is None else f"#{piece}")


def host_folder(host: int) -> str:
    return f"state-{host}" if host else "state"


def bounds(index: Sequence[slice], shape: Sequence[int]) -> Box:
    ranges = [each.indices(size) for each, size in zip(index, shape, strict=True)]
    return tuple(each[0] for each in ranges), tuple(each[1] for each in ranges)


def cut_of(array: Any) -> tuple[Piece, ...]:
    """Empty for an array that is written whole."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated:
        return ()
    return _cut(array.sharding, array.shape)


@functools.lru_cache(maxsize=256)
def _cut(sharding: Any, shape: tuple[int, ...]) -> tuple[Piece, ...]:
    holders: dict[Box, list[int]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        holders.setdefault(bounds(index, shape), []).append(device.process_index)
    # Hosts that hold the same pieces take turns, so that all of them write.
    return tuple((sorted(hosts)[n % len(hosts)], *box) for n, (box, hosts) in enumerate(sorted(holders.items())))


def copy_to_host(arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """This host's share, by key. The arrays may be donated afterwards."""
    host = jax.process_index()
    share: dict[str, Any] = {}
    for name, array in arrays.items():
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        if cut := cut_of(array):
            held = {bounds(shard.index, array.shape): shard.data for shard in array.addressable_shards}
            share |= {key_of(name, n): held[piece[1:]] for n, piece in enumerate(cut) if piece[0] == host}
        elif host == 0 and array.size:  # Orbax stores no empty array.
            # Through a shard where that will do, since an array keeps its own copy on the host for as long as it lives.
            is_one_shard = isinstance(array, jax.Array) and array.is_fully_replicated
            share[key_of(name)] = array.addressable_data(0) if is_one_shard else array
    jax.copy_to_host_async(share)
    return {key: np.asarray(piece) for key, piece in share.items()}


def write(folder: Path, share: Mapping[str, np.ndarray]) -> dict[str, int]:
    """Returns each file's CRC-32, once all are on the disk."""
    from etils import epath

    with private_names_of("orbax-checkpoint"):
        # The second is never used, but without it Orbax warns at every save.
        types = (np.ndarray, _OnAnyHost()), (jax.Array, ocp.type_handlers.ArrayHandler(array_metadata_store=None))
        handler = ocp.PyTreeCheckpointHandler(
            use_zarr3=True,
            multiprocessing_options=ocp.options.MultiprocessingOptions(primary_host=ocp.multihost.process_index()),
            type_handler_registry=ocp.type_handlers.create_type_handler_registry(*types),
        )
        chunks = dict.fromkeys(share, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
        arguments = ocp.args.PyTreeSave(dict(share), save_args=chunks, ocdbt_target_data_file_size=_FILE_BYTES)
    handler.save(epath.Path(folder), args=arguments)
    checksums = {}
    for name in OnDisk(folder).files():
        with (folder / name).open("rb") as file:
            checksums[name] = crc32(file)
            os.fsync(file.fileno())
    return checksums


class _OnAnyHost(ocp.type_handlers.NumpyHandler):
    """Orbax's own writes on process 0 alone, locks its files, and leaves a merge that fails if a path has brackets."""

    def __init__(self) -> None:
        super().__init__(deepcopy_host_arrays=False)

    async def _background_serialize(self, values: Any, infos: Any, args: Any = None) -> None:
        with private_names_of("orbax-checkpoint"):
            from orbax.checkpoint._src.serialization.tensorstore_utils import build_array_write_spec

        context = tensorstore.Context({"file_io_locking": {"mode": "none"}, "file_io_sync": False}, infos[0].ts_context)

        async def write_one(value: np.ndarray, info: Any, options: Any) -> None:
            shapes = {"global_shape": value.shape, "local_shape": value.shape}
            spec = build_array_write_spec(info, options, **shapes, dtype=value.dtype, use_ocdbt=True).json
            array = await tensorstore.open(spec, create=True, open=True, context=context)
            await array.write(value, can_reference_source_data_indefinitely=True)

        await asyncio.gather(*map(write_one, values, infos, args))
