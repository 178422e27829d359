"""A checkpoint's arrays, read in place with TensorStore. Each host reads what it needs, with no word to any other."""

import functools
import io
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore

from jaxpar.parallel import place
from jaxpar.runs._arrays import Box, bounds, host_folder, key_of
from jaxpar.runs._catalog import Catalog
from jaxpar.runs._manifest import Manifest
from jaxpar.storage import for_each

ARRAY_FILE = "$array"
_BYTES_AT_ONCE = 256 << 20
_PIECE_SECONDS = 600


class Reader:
    def __init__(self, catalog: Catalog, manifest: Manifest) -> None:
        self._manifest, self._arrays = manifest, manifest["arrays"]
        self._file = functools.partial(catalog.file, manifest["step"])
        self._patiently = catalog.run.patiently
        self._databases: dict[str, list[tensorstore.KvStore]] = {}

    def progress(self) -> dict[str, Any]:
        def load(value: dict[str, Any]) -> Any:
            is_file = value.keys() == {ARRAY_FILE} and value[ARRAY_FILE] in self._manifest["files"]
            return np.load(io.BytesIO(self._file(value[ARRAY_FILE]).read())) if is_file else value

        return json.loads(json.dumps(self._manifest["progress"]), object_hook=load)

    def whole(self, name: str) -> np.ndarray:
        shape = self._arrays[name]["shape"]
        return self._box(name, ((0,) * len(shape), tuple(shape)))

    def placed(self, wanted: Mapping[str, tuple[str, Any]]) -> dict[str, jax.Array]:
        """For each name in `wanted`: a stored array, with the type and the sharding of the one given beside it."""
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
            return self._read(f"{info['folder']}/{host_folder(0)}", key_of(name), start, stop)
        values = np.empty(stop - start, jnp.dtype(info["dtype"]))
        for number, (host, first, last) in enumerate(self._manifest["cuts"][info["cut"]]):
            low, high = np.maximum(start, first), np.minimum(stop, last)
            if (low < high).all():
                folder = f"{info['folder']}/{host_folder(host)}"
                part = self._read(folder, key_of(name, number), low - first, high - first)
                values[_slices(low - start, high - start)] = part
        return values

    def _read(self, folder: str, key: str, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        def request() -> np.ndarray:
            store = self._store_of(folder, f"{key}/")
            array = tensorstore.open({"driver": "zarr3"}, kvstore=store, read=True).result(_PIECE_SECONDS)
            return array[_slices(start, stop)].read().result(_PIECE_SECONDS)

        return self._patiently(request)

    def _store_of(self, folder: str, prefix: str) -> tensorstore.KvStore:
        if folder not in self._databases:
            # In a path with brackets, format 1 lacks the database that joins those of its processes.
            files = [
                x.removesuffix("/manifest.ocdbt") for x in self._manifest["files"] if x.endswith("/manifest.ocdbt")
            ]
            roots = [folder] if folder in files else [name for name in files if name.startswith(f"{folder}/")]
            self._databases[folder] = [_database(self._file(root).database()) for root in roots]
        stores = [database / prefix for database in self._databases[folder]]
        if len(stores) == 1:
            return stores[0]
        joined = tensorstore.KvStore.open("memory://").result()
        for store in stores:
            for name in store.list().result():
                joined[name] = store[name]
        return joined


def _database(files: tensorstore.KvStore) -> tensorstore.KvStore:
    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": 16 << 20}})
    return tensorstore.KvStore.open(
        {"driver": "ocdbt", "base": files.spec(retain_context=True)}, context=context
    ).result()


def _slices(start: Any, stop: Any) -> tuple[slice, ...]:
    return tuple(slice(int(low), int(high)) for low, high in zip(start, stop, strict=True))


def _box_on_this_host(like: Any) -> Box:
    """The smallest that holds the slices of all its devices."""
    boxes = [bounds(index, like.shape) for index in like.sharding.addressable_devices_indices_map(like.shape).values()]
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
        start, stop = np.array(bounds(index, like.shape), int) - origin
        return np.array(values[_slices(start, stop)], like.dtype)

    return jax.make_array_from_callback(like.shape, like.sharding, own)
