"""What a step does differently on each kind of device. Only speed and rounding depend on it."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jaxpar._host import is_tuned
from jaxpar._trees import PyTree
from jaxpar.backend._convolution import CpuConvolution

_JOINED_GRADIENT_BYTES = 2**28
_WITH_BARRIERS = "cse_barrier_expander,small-while-loop-hoisting"  # The second pass aborts on a barrier that is left.
O1 = 19  # XLA's number for that level. jax 0.10 doesn't take its name as a compiler option.

Choose = Callable[[jax.Array, Callable[[], PyTree], Callable[[], PyTree]], PyTree]


def _by_select(condition: jax.Array, if_true: Callable[[], PyTree], if_false: Callable[[], PyTree]) -> PyTree:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true(), if_false())


@dataclass(frozen=True)
class Tuning:
    """The choices for one kind of device. The defaults leave JAX and XLA as they come.

    Attributes:
        convolution: Stands in for XLA's convolution in Flax's layers; None leaves that.
        choose: Like `lax.cond`. A branch saves a CPU its copies, but makes a GPU wait for the host.
        stretches: Whether short steps run many to a dispatch.
        gathers_in_turn: Whether a split weight is gathered only once it is needed. Others' compilers overlap that
            with computation, within the memory they have; a CPU's would gather all weights first.
        kernels_first: Whether a convolution's kernel gradient must come before its input gradient.
        compiler_options: The options that XLA compiles every step with.
    """

    convolution: Callable[..., Any] | None = None
    choose: Choose = _by_select
    stretches: bool = False
    gathers_in_turn: bool = False
    kernels_first: bool = False
    compiler_options: dict[str, Any] = field(default_factory=dict)


def tuning_for(platform: str, devices: int, weight_parts: int, *, gathers: bool, recomputes: bool) -> Tuning:
    """`devices` share the rows that the traced code sees. A step that `gathers` takes split weights layer by layer."""
    if not is_tuned() or platform not in ("cpu", "gpu"):
        return Tuning()
    if platform == "gpu":
        return Tuning(kernels_first=not gathers, compiler_options=_advised_for_gpus() | _combining(weight_parts))
    # jax 0.10 removes the barriers that keep gathers in turn, and a block from its repetition, too early.
    keeps_barriers = (gathers or recomputes) and jax.__version_info__ < (0, 11) and not _has_flag("disable_hlo_passes")
    return Tuning(
        CpuConvolution(devices),
        jax.lax.cond,
        stretches=jax.process_count() == 1,  # Between processes, the latency of collectives dwarfs a stretch's gain.
        gathers_in_turn=True,
        compiler_options={"xla_disable_hlo_passes": _WITH_BARRIERS} if keeps_barriers else {},
    )


def _advised_for_gpus() -> dict[str, Any]:
    """The level that NVIDIA advises to overlap collectives with computation, unless the user has set a part of it."""
    has_level = jax.config.values["jax_optimization_level"] != "UNKNOWN"
    return {} if has_level or _has_flag("latency_|pipelin|double_buffering") else {"optimization_level": O1}


def _combining(parts: int) -> dict[str, Any]:
    """XLA joins reduce-scatters up to 30 MB of slices. With many parts, the whole gradients would wait for one."""
    is_needed = parts > 8 and not _has_flag("reduce_scatter_combine")
    return {"xla_gpu_reduce_scatter_combine_threshold_bytes": _JOINED_GRADIENT_BYTES // parts} if is_needed else {}


def _has_flag(pattern: str) -> bool:
    return re.search(pattern, os.environ.get("XLA_FLAGS", "")) is not None


def drawn_once(mask: jax.Array) -> jax.Array:
    """Has a dropout mask drawn once. A TPU's compiler would draw it anew inside each operation that reads it."""
    if not is_tuned():
        return mask
    return jax.lax.platform_dependent(mask, tpu=jax.lax.optimization_barrier, default=lambda mask: mask)
