"""Trains a PyTorch module as it is. PyTorch only traces it, and JAX runs the operations of that trace."""

from jaxpar.pytorch._wrapped import state_dict, wrap

__all__ = ["state_dict", "wrap"]
