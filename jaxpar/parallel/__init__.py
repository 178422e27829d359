"""Placement: the mesh, which rows and weights are where, and how sums cross devices."""

from jaxpar.parallel._collectives import global_mean
from jaxpar.parallel._per_device import per_device

__all__ = ["global_mean", "per_device"]
