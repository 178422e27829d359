"""Writes and reads a checkpoint's arrays. Each host handles its own share, with no word to any other host.

Hosts may share no disk, and Orbax can't write to S3, so each host makes an Orbax checkpoint of its own. An array that
is split over hosts is cut into pieces, named `NAME#NUMBER`; any other is written whole, by the first host.
"""

import functools
import io
import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore
from jax.sharding import NamedSharding, PartitionSpec

from jaxpar._internals import write_with_orbax
from jaxpar.parallel import place
from jaxpar.runs._catalog import Catalog, Manifest
from jaxpar.runs._migration import unmerged_array
from jaxpar.storage import Location, crc32, for_each, jsonable

Box = tuple[tuple[int, ...], tuple[int, ...]]
"""Where a part of an array starts and stops."""
Piece = tuple[int, tuple[int, ...], tuple[int, ...]]
"""The host that writes a part of an array, and where that part starts and stops."""

# A file is held in memory on its way to and from a bucket, and a chunk is the least that can be read.
_FILE_BYTES, _CHUNK_BYTES, _BYTES_AT_ONCE = 64 << 20, 32 << 20, 256 << 20
_PIECE_SECONDS = 600
_ARRAY_FILE, _MOST_NUMBERS_IN_JSON = "$array", 1 << 12


def describe(arrays: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: {"shape": list(array.shape), "dtype": str(array.dtype)} for name, array in arrays.items()}


def _key(name: str, piece: int | None = None) -> str:
    """The name under which Orbax stores an array. It makes paths of these, so slashes become dots."""
    return name.replace("%", "%25").replace(".", "%2E").replace("/", ".") + ("" if piece is None else f"#{piece}")


def host_folder(host: int) -> str:
    return f"state-{host}" if host else "state"


def _bounds(index: Sequence[slice], shape: Sequence[int]) -> Box:
    ranges = [each.indices(size) for each, size in zip(index, shape, strict=True)]
    return tuple(each[0] for each in ranges), tuple(each[1] for each in ranges)


def cut_of(array: Any) -> tuple[Piece, ...]:
    """The pieces of an array that is split over hosts. Any other array has none, and is written whole."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated:
        return ()
    return _cut(array.sharding, array.shape)


@functools.lru_cache(maxsize=256)
def _cut(sharding: Any, shape: tuple[int, ...]) -> tuple[Piece, ...]:
    holders: dict[Box, list[int]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        holders.setdefault(_bounds(index, shape), []).append(device.process_index)
    # Hosts that hold the same pieces take turns, so that all of them write.
    return tuple((sorted(hosts)[n % len(hosts)], *box) for n, (box, hosts) in enumerate(sorted(holders.items())))


def copy_to_host(arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Copies what this host has to write off the devices, so that the arrays may be donated afterwards."""
    host = jax.process_index()
    share: dict[str, Any] = {}
    for name, array in arrays.items():
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        if cut := cut_of(array):
            held = {_bounds(shard.index, array.shape): shard.data for shard in array.addressable_shards}
            share |= {_key(name, n): held[piece[1:]] for n, piece in enumerate(cut) if piece[0] == host}
        elif host == 0 and array.size:  # Orbax stores no empty array.
            # Through a shard where that will do, since an array keeps its own copy on the host for as long as it lives.
            is_one_shard = isinstance(array, jax.Array) and array.is_fully_replicated
            share[_key(name)] = array.addressable_data(0) if is_one_shard else array
    jax.copy_to_host_async(share)
    return {key: np.asarray(piece) for key, piece in share.items()}


def write(folder: Path, share: Mapping[str, np.ndarray]) -> dict[str, int]:
    """Returns each file's CRC-32, once all are on the disk."""
    (witness := folder / ".writing").touch()
    write_with_orbax(folder, share, chunk_bytes=_CHUNK_BYTES, file_bytes=_FILE_BYTES)
    checksums = {}
    for name in set(Location.of(folder).files()) - {witness.name}:
        with (folder / name).open("rb") as file:
            checksums[name] = crc32(file)
            os.fsync(file.fileno())
    witness.unlink()  # This fails if the folder was moved meanwhile, and Orbax wrote only its last files here.
    return checksums


def split_progress(progress: Mapping[str, Any], folder: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Copies the loop's progress as JSON. Large arrays are returned apart, by the file in `folder` that they go to."""
    large: dict[str, np.ndarray] = {}

    def plain(value: Any) -> Any:
        if not isinstance(value, np.ndarray) or value.size <= _MOST_NUMBERS_IN_JSON:
            return jsonable(value)
        are_counts = value.dtype.kind == "i" and value.min() >= 0  # Those of a confusion matrix are mostly small.
        dtype = np.min_scalar_type(value.max()) if are_counts else value.dtype
        large[name := f"{folder}/{len(large)}.npy"] = value.astype(dtype)
        return {_ARRAY_FILE: name}

    return json.loads(json.dumps(progress, default=plain)), large


class Reader:
    """Reads one checkpoint in place, with TensorStore. Orbax's own reader would wait for the other hosts."""

    def __init__(self, catalog: Catalog, manifest: Manifest) -> None:
        self.manifest, self._arrays = manifest, manifest["arrays"]
        self._file = functools.partial(catalog.file, manifest["step"])
        self._patiently = catalog.run.patiently
        self._databases: dict[str, tensorstore.KvStore] = {}

    def progress(self) -> dict[str, Any]:
        """The loop's progress, with the large arrays that `split_progress` put into files of their own."""

        def load(value: dict[str, Any]) -> Any:
            is_file = value.keys() == {_ARRAY_FILE} and value[_ARRAY_FILE] in self.manifest["files"]
            return np.load(io.BytesIO(self._file(value[_ARRAY_FILE]).read())) if is_file else value

        return json.loads(json.dumps(self.manifest["progress"]), object_hook=load)

    def whole(self, name: str) -> np.ndarray:
        shape = self._arrays[name]["shape"]
        return self._box(name, ((0,) * len(shape), tuple(shape)))

    def placed(self, wanted: Mapping[str, tuple[str, Any]]) -> dict[str, jax.Array]:
        """Reads arrays onto the devices. `wanted` gives each one's stored name, and an array that it is to be like."""
        arrays = {}
        for group in _in_groups({name: _box_on_this_host(like) for name, (_, like) in wanted.items()}):
            read = for_each(lambda item: self._box(wanted[item[0]][0], item[1]), group)
            for (name, box), values in zip(group, read, strict=True):
                arrays[name] = _placed(values, box[0], wanted[name][1])
        return arrays

    def _box(self, name: str, box: Box) -> np.ndarray:
        info, (start, stop) = self._arrays[name], np.array(box, int)
        if not all(stop - start):
            return np.empty(stop - start, jnp.dtype(info["dtype"]))
        if "cut" not in info:
            return self._read(f"{info['folder']}/{host_folder(0)}", _key(name), start, stop)
        values = np.empty(stop - start, jnp.dtype(info["dtype"]))
        for number, (host, first, last) in enumerate(self.manifest["cuts"][info["cut"]]):
            low, high = np.maximum(start, first), np.minimum(stop, last)
            if (low < high).all():
                folder = f"{info['folder']}/{host_folder(host)}"
                part = self._read(folder, _key(name, number), low - first, high - first)
                values[_slices(low - start, high - start)] = part
        return values

    def _read(self, folder: str, key: str, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        def request() -> np.ndarray:
            store = unmerged_array(self.manifest, folder, key, self._database)
            store = self._database(folder) / f"{key}/" if store is None else store
            array = tensorstore.open({"driver": "zarr3"}, kvstore=store, read=True).result(_PIECE_SECONDS)
            return array[_slices(start, stop)].read().result(_PIECE_SECONDS)

        return self._patiently(request)

    def _database(self, folder: str) -> tensorstore.KvStore:
        if folder not in self._databases:
            spec = {"driver": "ocdbt", "base": self._file(folder).database().spec(retain_context=True)}
            context = tensorstore.Context({"cache_pool": {"total_bytes_limit": 16 << 20}})
            self._databases[folder] = tensorstore.KvStore.open(spec, context=context).result()
        return self._databases[folder]


def _slices(start: Any, stop: Any) -> tuple[slice, ...]:
    return tuple(slice(int(low), int(high)) for low, high in zip(start, stop, strict=True))


def _box_on_this_host(like: Any) -> Box:
    """The smallest box that holds the slices of all this host's devices."""
    boxes = [_bounds(index, like.shape) for index in like.sharding.addressable_devices_indices_map(like.shape).values()]
    starts, stops = zip(*boxes, strict=True)
    return tuple(map(min, zip(*starts, strict=True))), tuple(map(max, zip(*stops, strict=True)))


def _in_groups(boxes: Mapping[str, Box]) -> Iterator[list[tuple[str, Box]]]:
    sizes = (4 * math.prod(high - low for low, high in zip(*box, strict=True)) for box in boxes.values())
    ends = zip(itertools.accumulate(sizes), boxes.items(), strict=True)
    for _, group in itertools.groupby(ends, lambda each: each[0] // _BYTES_AT_ONCE):
        yield [item for _, item in group]


def _placed(values: np.ndarray, origin: tuple[int, ...], like: Any) -> jax.Array:
    if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(place(values, like.sharding), dtype=like.dtype)

    def own(index: Any) -> np.ndarray:
        start, stop = np.array(_bounds(index, like.shape), int) - origin
        return np.array(values[_slices(start, stop)], like.dtype)

    return jax.make_array_from_callback(like.shape, like.sharding, own)


def can_digest(array: object) -> bool:
    if not isinstance(array, jax.Array) or not isinstance(array.sharding, NamedSharding):
        return False
    is_real = jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)
    return is_real and jax.dtypes.itemsize_bits(array.dtype) in (8, 16, 32, 64)


def device_digest(array: jax.Array) -> str:
    """Digests an array on its devices, so that one which hasn't changed needn't leave them. All hosts call it.

    The 64 bits are sums of integers, so they are the same however the array is split.
    """
    assert isinstance(array.sharding, NamedSharding)
    with jax.enable_x64(array.dtype.itemsize == 8):
        return np.asarray(_sums(NamedSharding(array.sharding.mesh, PartitionSpec()))(array)).tobytes().hex()


@functools.lru_cache(maxsize=8)
def _sums(replicated: NamedSharding) -> jax.stages.Wrapped:
    def sums(array: jax.Array) -> jax.Array:
        bits = jax.lax.bitcast_convert_type(array, f"uint{min(32, 8 * array.dtype.itemsize)}").astype(jnp.uint32)
        places = jnp.zeros((), jnp.uint32)
        for axis, size in enumerate(bits.shape):
            places = places * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, bits.shape, axis)
        return jnp.stack(
            [_mixed(bits ^ _mixed(places + np.uint32(seed))).sum(dtype=jnp.uint32) for seed in (1, 1 << 31)]
        )

    return jax.jit(sums, out_shardings=replicated)


def _mixed(x: jax.Array) -> jax.Array:
    """MurmurHash3's last step: each bit of the result depends on all of `x`'s, and no two give the same."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * np.uint32(factor)
    return x ^ (x >> 16)
