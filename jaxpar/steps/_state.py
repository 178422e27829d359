"""Everything that a step reads and writes."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpar._errors import InputError
from jaxpar.parallel._placement import Placement, place
from jaxpar.steps._model import Architecture, Weights
from jaxpar.steps._phases import Phase, first_optimizer_state
from jaxpar.steps._precision import LossScale, Precision

_MOMENTUM = "batch_norm_momentum"
_BUILT_IN_SCALARS = {"lr_scale": 1.0, _MOMENTUM: math.nan}


def stored_scalar(name: str, value: float) -> float:
    """Users say "each layer's own momentum" with NaN. The state says -1, since `jax.debug_nans` stops at any NaN."""
    if name == _MOMENTUM and value < 0:
        raise InputError(f"{name} must be from 0 to 1, or NaN for each layer's own, not {value}.")
    return -1.0 if name == _MOMENTUM and math.isnan(value) else value


def shown_scalars(scalars: Mapping[str, Any], where: Any = jnp.where) -> dict[str, Any]:
    return {**scalars, _MOMENTUM: where(scalars[_MOMENTUM] < 0, math.nan, scalars[_MOMENTUM])}


@dataclass(frozen=True)
class Ema:
    """An exponential moving average of the weights and batch statistics, updated at every applied step.

    Attributes:
        decay: The share of the old average that each step keeps. The average starts at the initial weights.
        validate: Whether `fit` scores the average on `val`, instead of the weights themselves.
    """

    decay: float = 0.999
    validate: bool = dataclasses.field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        if not 0 <= self.decay < 1:
            raise InputError(f"The EMA's decay must be at least 0 and below 1, not {self.decay}.")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainState:
    """A pytree of arrays on the devices. Weights are flat dicts, keyed by names such as `blocks/0/conv/kernel`.

    `train_step` donates the state it is given: use the one that it returns.

    Attributes:
        step: The steps taken, skipped ones too.
        skipped: How many of them were skipped for a NaN or an infinity.
        params: The weights that learn, in any phase.
        frozen: The parameters that `trainable` leaves out.
        stats: What the forward pass updates, such as batch statistics.
        opt_state: The optimizer's state; with phases, a dict of them.
        scalars: What callbacks set with `Trainer.set_scalar`.
    """

    step: Any
    skipped: Any
    params: Weights
    frozen: Weights
    stats: Weights
    opt_state: Any
    ema: Weights | None
    loss_scale: LossScale | None
    scalars: dict[str, Any]

    @property
    def weights(self) -> Weights:
        return self.params | self.frozen | self.stats

    def averaged(self) -> "TrainState":
        """The same state with the moving averages in place of the weights."""
        if self.ema is None:
            raise InputError("This trainer keeps no average of its weights. Make it with ema=jaxpar.Ema(decay).")
        return self.with_weights(self.ema)

    def with_weights(self, weights: Weights) -> "TrainState":
        """The same state with these weights in place of those of the same names."""
        params, frozen, stats = (
            {name: weights.get(name, own) for name, own in part.items()}
            for part in (self.params, self.frozen, self.stats)
        )
        return dataclasses.replace(self, params=params, frozen=frozen, stats=stats)


def initial_state(
    weights: Weights,
    architecture: Architecture,
    phases: tuple[Phase, ...],
    placement: Placement,
    precision: Precision,
    *,
    ema: Ema | None,
    scalars: Mapping[str, float],
) -> TrainState:
    """Places the state exactly as a step returns it, since any difference would cost a second compilation."""

    def placed(names: list[str], *, split: bool = True) -> Weights:
        masters = {name: precision.master(weights[name], name) for name in names}
        return {
            name: place(master, placement.weight_sharding(master.shape) if split else placement.replicated)
            for name, master in masters.items()
        }

    def init_optimizer(params: Weights) -> Any:
        # Weakly typed leaves would turn strong in the first step. Copies keep it from sharing the parameters' buffers.
        return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), first_optimizer_state(phases, params))

    params, stats = placed(architecture.params), placed(architecture.stats, split=False)
    shardings = jax.tree.map(lambda x: placement.weight_sharding(x.shape), jax.eval_shape(init_optimizer, params))
    float_stats = [name for name, stat in stats.items() if jnp.issubdtype(stat.dtype, jnp.floating)]
    scalars = {name: stored_scalar(name, value) for name, value in {**_BUILT_IN_SCALARS, **scalars}.items()}
    return TrainState(
        step=placement.replicate(np.int32(0)),
        skipped=placement.replicate(np.int32(0)),
        params=params,
        frozen=placed(architecture.frozen),
        stats=stats,
        opt_state=jax.jit(init_optimizer, out_shardings=shardings)(params),
        ema=None if ema is None else placed(architecture.params) | placed(float_stats, split=False),
        loss_scale=jax.tree.map(placement.replicate, precision.first_loss_scale()),
        scalars={name: placement.replicate(precision.master(float(value), name)) for name, value in scalars.items()},
    )
