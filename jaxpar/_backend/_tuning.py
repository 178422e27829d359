"""What a step does differently on each kind of device. Only speed and rounding depend on it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxpar._backend._convolution import CpuConvolution
from jaxpar._backend._switch import is_tuned
from jaxpar._trees import PyTree

if TYPE_CHECKING:
    from jaxpar.parallel._placement import Placement

Choose = Callable[[jax.Array, Callable[[], PyTree], Callable[[], PyTree]], PyTree]


def _by_select(condition: jax.Array, if_true: Callable[[], PyTree], if_false: Callable[[], PyTree]) -> PyTree:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true(), if_false())


@dataclass(frozen=True)
class Tuning:
    """
    Attributes:
        convolution: Stands in for XLA's convolution in Flax's layers; None leaves that.
        choose: Like `lax.cond`. A branch saves a CPU its copies, but makes a GPU wait for the host.
        stretches: Whether short steps run many to a dispatch.
    """

    convolution: Callable[..., Any] | None = None
    choose: Choose = _by_select
    stretches: bool = False


def tuning_for(placement: "Placement") -> Tuning:
    if placement.platform != "cpu" or not is_tuned():
        return Tuning()
    # Between processes, the latency of collectives dwarfs a stretch's gain.
    return Tuning(CpuConvolution(placement.shares), jax.lax.cond, stretches=jax.process_count() == 1)
