"""Everything that a step reads and writes."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpar._errors import InputError
from jaxpar._trees import name_of
from jaxpar.parallel import LARGE, Placement, place
from jaxpar.steps._description import StepDescription
from jaxpar.steps._model import Weights
from jaxpar.steps._precision import LossScale

_MOMENTUM = "batch_norm_momentum"
_BUILT_IN_SCALARS = {"lr_scale": 1.0, _MOMENTUM: math.nan}


def stored_scalar(name: str, value: float) -> float:
    """Users say "each layer's own momentum" with NaN. The state says -1, since `jax.debug_nans` stops at any NaN."""
    if name == _MOMENTUM and value < 0:
        raise InputError(f"{name} must be from 0 to 1, or NaN for each layer's own, not {value}.")
    return -1.0 if name == _MOMENTUM and math.isnan(value) else value


def shown_scalars(scalars: Mapping[str, Any], where: Any = jnp.where) -> dict[str, Any]:
    return {**scalars, _MOMENTUM: where(scalars[_MOMENTUM] < 0, math.nan, scalars[_MOMENTUM])}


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

    @property
    def small_stats(self) -> set[str]:
        """The statistics that are never split, since each step writes them whole and a host may read them alone."""
        return {name for name, stat in self.stats.items() if stat.size < LARGE}

    def averaged(self) -> "TrainState":
        """The same state with the moving averages in place of the weights."""
        if self.ema is None:
            raise InputError("This trainer keeps no average of its weights. Make it with ema=jaxpar.Ema(decay).")
        return self.with_weights(self.ema)

    def shapes(self) -> "TrainState":
        """The same state without its values."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), self)

    def with_weights(self, weights: Weights) -> "TrainState":
        """The same state with these weights in place of those of the same names."""
        params, frozen, stats = (
            {name: weights.get(name, own) for name, own in part.items()}
            for part in (self.params, self.frozen, self.stats)
        )
        return dataclasses.replace(self, params=params, frozen=frozen, stats=stats)


def state_shapes(description: StepDescription, placement: Placement, weights: Weights) -> TrainState:
    """The shape, type and sharding of each array, exactly as a step returns it. Any other would compile it again."""
    architecture, options, precision = description.architecture, description.options, description.options.numbers

    def stored(weight: Any, *, frozen: bool = False) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(np.shape(weight), precision.stored_type(weight, frozen=frozen))

    params, stats = (
        {name: stored(weights[name]) for name in part} for part in (architecture.params, architecture.stats)
    )
    floats = {name: stat for name, stat in stats.items() if jnp.issubdtype(stat.dtype, jnp.floating)}
    state = TrainState(
        step=stored(np.int32(0)),
        skipped=stored(np.int32(0)),
        params=params,
        frozen={name: stored(weights[name], frozen=True) for name in architecture.frozen},
        stats=stats,
        opt_state=jax.eval_shape(description.first_optimizer_state, params),
        ema=None if options.ema is None else params | floats,
        loss_scale=jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype), precision.first_loss_scale()),
        scalars={name: stored(0.0) for name in {**_BUILT_IN_SCALARS, **(options.scalars or {})}},
    )
    slicing = placement.slicing(weights, description.fsdp_axes)
    slicing.warn_of_uneven(weights)
    state = jax.tree.map_with_path(lambda at, x: x.update(sharding=slicing.sharding(x.shape, name_of(at))), state)
    whole = {name: stats[name].update(sharding=placement.replicated) for name in state.small_stats}
    averages = state.ema and {name: whole.get(name, mean) for name, mean in state.ema.items()}
    return dataclasses.replace(state.with_weights(whole), ema=averages)


def initial_state(
    description: StepDescription, placement: Placement, weights: Weights, *, owned: bool = False
) -> TrainState:
    """Puts the weights on the devices. If nobody else has them (`owned`), those that lie right aren't copied."""
    if any(isinstance(weight, jax.ShapeDtypeStruct) for weight in weights.values()):
        raise InputError(
            "The model's weights have shapes but no values. Build it outside nnx.eval_shape, or pass its function."
        )
    for name, weight in weights.items():
        _require_narrow_integers(name, weight)
    placement.check_devices()
    given = {**_BUILT_IN_SCALARS, **(description.options.scalars or {})}
    scalars = {name: stored_scalar(name, float(value)) for name, value in given.items()}
    shapes = state_shapes(description, placement, weights)

    def placed(value: Any, like: jax.ShapeDtypeStruct, reuse: bool = False) -> jax.Array:
        if reuse and isinstance(value, jax.Array) and (value.sharding, value.dtype) == (like.sharding, like.dtype):
            return value
        return place(value, like.sharding, like.dtype)

    def all_placed(values: Mapping[str, Any], like: Weights, reuse: bool = False) -> Weights:
        return {name: placed(values[name], each, reuse) for name, each in like.items()}

    params = all_placed(weights, shapes.params, owned)
    shardings = jax.tree.map(lambda x: x.sharding, shapes.opt_state)
    step, first = placed(0, shapes.step), description.first_optimizer_state
    return TrainState(
        step=step,
        skipped=placed(0, shapes.skipped),
        params=params,
        frozen=all_placed(weights, shapes.frozen, owned),
        stats=all_placed(weights, shapes.stats, owned),
        opt_state=jax.jit(functools.partial(placement.over_state, first), out_shardings=shardings)(step, params),
        ema=shapes.ema and all_placed(weights, shapes.ema),
        loss_scale=jax.tree.map(placed, description.options.numbers.first_loss_scale(), shapes.loss_scale),
        scalars=all_placed(scalars, shapes.scalars),
    )


def _require_narrow_integers(name: str, weight: Any) -> None:
    if isinstance(weight, int | np.ndarray | np.integer) and (array := np.asarray(weight)).dtype.kind in "iu":
        narrow = jax.dtypes.canonicalize_dtype(array.dtype)
        if narrow != array.dtype and (array.astype(narrow) != array).any():
            raise InputError(f'The model\'s {name!r} holds integers beyond 32 bits. Use precision="float64" for them.')
