"""How work is split over devices. The public names serve hand-written `jax.pmap` and `jax.shard_map` code."""

from jaxpar.parallel._collectives import global_mean

__all__ = ["global_mean"]
