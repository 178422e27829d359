"""Keeps sorts, queues and data-dependent loops on the device that holds their rows."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jaxpar._trees import PyTree
from jaxpar.parallel._collectives import Axis
from jaxpar.parallel._rows import current_rows, using


def per_device(fn: Callable[..., Any], *shared: Any) -> Callable[..., Any]:
    """A function of arrays of rows that runs `fn(*shared, *rows)` on each device's own rows. Use it inside a loss.

    Left to itself, XLA would gather the batch for sorts and scatters, and make all devices take every turn of every
    data-dependent loop. A row's result must not depend on which other rows come with it.

    Args:
        fn: Its arguments and results have the rows on their leading axis.
        shared: What all devices need whole, such as a part of the model. Changes to its variables aren't kept.
    """

    def mapped(*arrays: Any) -> Any:
        rows = current_rows()
        if rows is None:
            return fn(*shared, *arrays)
        # Under "pmap", the rows are split already. Without their padding, they may not divide.
        if (split := rows.axis.split) is None or split.mesh.size == 1 or len(rows.valid) % split.mesh.size:
            with rows.sites.vouching():
                return fn(*shared, *arrays)

        def on_one_device(whole: PyTree, own: PyTree) -> Any:
            (shared, count, key, momentum), (arrays, valid, keys) = whole, own
            scope = {"valid": valid, "count": count, "keys": keys, "key": key, "momentum": momentum}
            with using(dataclasses.replace(rows, axis=Axis(split.spec[0]), overflows=[], are_whole=False, **scope)):
                return fn(*shared, *arrays)

        return jax.shard_map(
            on_one_device,
            mesh=split.mesh,
            in_specs=(PartitionSpec(), split.spec),
            out_specs=split.spec,
            check_vma=False,
        )((shared, rows.count, rows.key, rows.momentum), (arrays, rows.valid, rows.keys))

    return mapped
