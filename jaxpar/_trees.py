"""Names for the leaves of a pytree, such as `blocks/0/conv/kernel`. Filters, messages and stored files all use them."""

import fnmatch
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxpar._errors import InputError, shorten
from jaxpar._host import release_pages

PyTree = Any


def name_of(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def named_leaves(tree: PyTree) -> dict[str, Any]:
    """The leaves by name, in the tree's own order."""
    leaves: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = name_of(path)
        if name in leaves:
            raise InputError(f"Two arrays are both named {name!r}. Rename the key that holds a '/'.")
        leaves[name] = leaf
    return leaves


def plain_dicts(tree: PyTree) -> PyTree:
    """Turns mappings into dicts, at any depth. JAX takes others, such as the outputs of transformers, for leaves."""
    return {key: plain_dicts(value) for key, value in tree.items()} if isinstance(tree, Mapping) else tree


def matching(pattern: str, names: Iterable[str], kind: str = "parameter") -> set[str]:
    """The names that a glob matches, whole or as a parent: `head` and `head/*` both match `head/kernel`."""
    names = list(names)
    found = {name for name in names if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}/*")}
    if not found:
        raise InputError(f"The pattern {pattern!r} matches no {kind}. Their names are {shorten(names, 8)}.")
    return found


def shape_differences(saved: Mapping[str, Iterable[int]], here: Mapping[str, Iterable[int]]) -> list[str]:
    """Describes, array by array, how two sets of named shapes differ."""
    return [
        *(f"{name} is only in the run" for name in saved if name not in here),
        *(f"{name} is not in the run" for name in here if name not in saved),
        *(
            f"{name} has shape {tuple(saved[name])} in the run and {tuple(here[name])} here"
            for name in saved
            if name in here and tuple(saved[name]) != tuple(here[name])
        ),
    ]


def is_on_disk(leaf: Any) -> bool:
    """Whether it reads rows as they are asked for, like an h5py or a Zarr array. pandas would index by label."""
    in_memory = isinstance(leaf, np.ndarray | np.generic | jax.Array) or hasattr(leaf, "iloc")
    has_rows = hasattr(leaf, "__array__") and hasattr(leaf, "__getitem__") and bool(getattr(leaf, "shape", ()))
    return has_rows and not in_memory and isinstance(getattr(leaf, "dtype", None), np.dtype)


def fingerprint(tree: PyTree) -> str:
    """A digest of the names, types, shapes and values of a tree's leaves."""
    digest = hashlib.sha256()
    for name, leaf in named_leaves(tree).items():
        array = leaf if is_on_disk(leaf) else np.atleast_1d(np.asarray(leaf))
        digest.update(f"{name} {array.dtype} {tuple(array.shape)}".encode())
        rows = max(1, (1 << 24) // max(1, np.asarray(array[:1]).nbytes))  # In pieces, since it may be on disk.
        for start in range(0, array.shape[0], rows):
            piece = np.asarray(array[start : start + rows])
            digest.update(repr(piece.tolist()).encode() if piece.dtype == object else piece.tobytes())
        release_pages(array)
    return digest.hexdigest()[:32]
