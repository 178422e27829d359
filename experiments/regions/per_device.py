"""Keeps sorts, queues and data-dependent loops on the device that holds their rows."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec


def per_device(fn: Callable[..., Any], *shared: Any) -> Callable[..., Any]:
    """A function of arrays of rows that runs `fn(*shared, *rows)` on each device's own rows.

    Left to itself, XLA would gather the batch for such work, and make all devices take every turn of every loop. A
    row's result must not depend on which other rows come with it.
    """

    def mapped(*rows: Any) -> Any:
        meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(rows))
        mesh = next((mesh for mesh in meshes if mesh.size > 1), None)
        if mesh is None or mesh.manual_axes:  # One device; or the "pmap" strategy, which has split the rows already.
            return fn(*shared, *rows)
        split = PartitionSpec(mesh.axis_names)
        return jax.shard_map(
            lambda shared, rows: fn(*shared, *rows),
            mesh=mesh,
            in_specs=(PartitionSpec(), split),
            out_specs=split,
            check_vma=False,
        )(shared, rows)

    return mapped
