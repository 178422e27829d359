"""Between PyTorch's tensors and types and those of NumPy, which knows bfloat16 only through JAX."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch


def numpy_type(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A copy."""
    plain = tensor.detach().float() if tensor.dtype == torch.bfloat16 else tensor.detach()
    return np.array(plain.numpy(), numpy_type(tensor.dtype), order="C")


def to_tensor(array: Any, dtype: torch.dtype) -> torch.Tensor:
    """A copy."""
    return torch.from_numpy(np.array(array, np.float32 if array.dtype == jnp.bfloat16 else None)).to(dtype)
