"""Lets a CPU take a GPU's way through attention.

JAX's own code for cuDNN runs: its checks, gradients, batching and partitioning. Only the two kernels are stood in for.
"""

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.interpreters import mlir

from jaxpar import models
from jaxpar.models import _blocks


def stand_in(monkeypatch):
    """Returns a list that gets "forward" or "backward" for each kernel that is lowered."""
    kernels, by_platform = [], jax.lax.platform_dependent

    def attention(queries, keys, values, bias, *, scale, mask_type, variadic_args, **_):
        inputs = (x.astype(jnp.float32) for x in (queries, keys, values))
        bias = bias.astype(jnp.float32) if variadic_args[0] else None
        causal = mask_type == fused.MaskType.CAUSAL
        return jax.nn.dot_product_attention(*inputs, bias, scale=scale, is_causal=causal).astype(queries.dtype)

    def forward(*arrays, is_training, **options):
        kernels.append("forward")
        result = attention(*arrays[:4], **options)
        return [result, result[..., 0].swapaxes(1, 2).astype(jnp.float32)][: 1 + is_training]

    def backward(*arrays, **options):
        kernels.append("backward")
        result, pullback = jax.vjp(lambda *inputs: attention(*inputs, **options), *arrays[:4])
        *_, kept, of_result = arrays
        gradients = pullback(of_result + (kept - result))  # So that a wrong residual shows.
        return gradients[: 3 + options["variadic_args"][1]]

    def as_on_a_gpu(*arrays, **ways):
        return by_platform(*arrays, **{"cpu" if name == "cuda" else name: way for name, way in ways.items()})

    mlir.register_lowering(fused._dot_product_attention_fwd_p, mlir.lower_fun(forward), "cpu")
    mlir.register_lowering(fused._dot_product_attention_bwd_p, mlir.lower_fun(backward), "cpu")
    monkeypatch.setattr(jax.lax, "platform_dependent", as_on_a_gpu)
    pretend_present(monkeypatch)
    return kernels


def pretend_present(monkeypatch):
    """Enough to trace a program and to lower it for a GPU."""
    monkeypatch.setattr(fused, "check_cudnn_version", lambda: 92300)
    for module in (_blocks, models):
        monkeypatch.setattr(module, "has_fused_kernel", lambda: True)
