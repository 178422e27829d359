"""What a step is on any devices (the model's structure, the phases and the options), and the state that it changes."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxpar._errors import InputError
from jaxpar._trees import PyTree, name_of
from jaxpar.nn import parts_named
from jaxpar.parallel import LARGE, Axis, Placement, Rows, place
from jaxpar.steps._context import StepContext, UserFunction, read_for_training, with_context, with_overflows
from jaxpar.steps._model import Architecture, Learners, Weights, architecture_of, chosen_axes
from jaxpar.steps._options import LossScale, StepOptions

_MOMENTUM = "batch_norm_momentum"
_BUILT_IN_SCALARS = {"lr_scale": 1.0, _MOMENTUM: math.nan}


@dataclass(frozen=True)
class Call:
    """One of the user's functions, and how a step calls it.

    Attributes:
        read: Turns what `fn` returns into arrays, given the rows.
        phase: Its place in the step, which keys its draws.
        with_overflows: Adds to those arrays how many integer sums of `ctx.sum` have wrapped.
    """

    fn: UserFunction
    read: Callable[[Any, Rows], PyTree]
    training: bool
    phase: int = 0
    with_overflows: Callable[[PyTree, jax.Array, Axis], PyTree] = with_overflows


@dataclass(frozen=True)
class Phase:
    """One loss, with its optimizer and the parameters that it updates. A step runs its phases one after another.

    Attributes:
        name: None for the only phase of a plain loss function.
        number: Its place in the step.
    """

    name: str | None
    number: int
    loss: UserFunction
    optimizer: optax.GradientTransformationExtraArgs
    learners: Learners

    @property
    def call(self) -> Call:
        return Call(self.loss, read_for_training, training=True, phase=self.number)

    def own_state(self, opt_state: PyTree) -> PyTree:
        return opt_state if self.name is None else opt_state[self.name]

    def with_own_state(self, opt_state: PyTree, own: PyTree) -> PyTree:
        return own if self.name is None else {**opt_state, self.name: own}


@dataclass(frozen=True, eq=False)
class StepDescription:
    """All that defines a step apart from the devices and the weights' values. It can be sent to another process.

    `initial_state` and `Steps` turn it into a state and compiled steps for one placement.

    Attributes:
        remat: The paths of the modules that are recomputed in the backward pass.
        fsdp_axes: For each weight that the user has made a choice for, the axes that may be split.
        after_step: The user's function of that name, as one that always takes `ctx`.
    """

    options: StepOptions
    architecture: Architecture
    phases: tuple[Phase, ...]
    remat: frozenset[str]
    fsdp_axes: Mapping[str, Sequence[int]]
    after_step: Callable[[Any, StepContext], Any] | None

    @classmethod
    def of(cls, model: Any, optimizer: Any, loss: Any, options: StepOptions) -> "StepDescription":
        """The optimizer, the loss and `trainable` are either one of each or three dicts with the same keys."""
        trainable = options.trainable
        if not any(isinstance(argument, Mapping) for argument in (optimizer, loss, trainable)):
            optimizer, loss, trainable = ({None: argument} for argument in (optimizer, loss, trainable))
        else:
            _check_phase_names({"loss": loss, "optimizer": optimizer, "trainable": trainable})
        architecture = architecture_of(model, [trainable[name] for name in loss])
        phases = tuple(
            Phase(name, number, with_context(loss[name], "loss"), _checked(optimizer[name]), learners)
            for number, (name, learners) in enumerate(zip(loss, architecture.learners, strict=True))
        )
        for phase in phases:
            if phase.name is not None and not phase.learners.names:
                raise InputError(f"The phase {phase.name!r} has no parameter to train. Check its trainable filter.")
        remat = parts_named(options.remat, model, architecture.weights_of(model))
        hook = options.after_step
        after_step = None if hook is None else with_context(hook, "after_step function", ("model",))
        axes = chosen_axes(model, architecture.weights_of(model), options.fsdp_axes)
        return cls(options, architecture, phases, remat, axes, after_step)

    def require_parameters(self) -> None:
        if not self.architecture.params:
            raise InputError("The model has no parameter to train. Check the model, and the trainable filter.")

    def eval_losses(self, eval_loss: Any) -> dict[str | None, UserFunction]:
        """What evaluation runs, by phase. A dict replaces the losses that it names, and a function all of them."""
        if eval_loss is not None and not isinstance(eval_loss, Mapping):
            return {None: with_context(eval_loss, "eval_loss")}
        own = {name: with_context(fn, "eval_loss") for name, fn in (eval_loss or {}).items()}
        if unknown := [name for name in own if name not in [phase.name for phase in self.phases]]:
            raise InputError(
                f"eval_loss names the phases {unknown}, which loss doesn't have. Use its keys, or a function."
            )
        return {phase.name: own.get(phase.name, phase.loss) for phase in self.phases}

    def first_optimizer_state(self, params: Weights) -> PyTree:
        opt_state: PyTree = {}
        for phase in self.phases:
            opt_state = phase.with_own_state(opt_state, phase.optimizer.init(phase.learners.as_tree(params)))
        # Weakly typed leaves would turn strong in the first step. Copies keep it from sharing the parameters' buffers.
        return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), opt_state)


def _check_phase_names(arguments: Mapping[str, Any]) -> None:
    keys = {what: list(value) if isinstance(value, Mapping) else None for what, value in arguments.items()}
    if not all(keys.values()) or len({frozenset(names or ()) for names in keys.values()}) > 1:
        listed = ", ".join(
            f"{what} {'is no dict' if names is None else f'has {names}'}" for what, names in keys.items()
        )
        raise InputError(f"For phases, loss, optimizer and trainable must be dicts with the same keys, but {listed}.")
    for name in arguments["loss"]:
        if not isinstance(name, str) or not name or "/" in name or name in ("train", "val"):
            raise InputError(f"Rename the phase {name!r}: a name is text with no '/', and neither 'train' nor 'val'.")


def _checked(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise InputError(f"The optimizer must be an optax transformation, like optax.adam(1e-3), not {optimizer!r}.")
    if isinstance(optimizer, optax.GradientTransformationExtraArgs):  # optax.contrib.sam is one, but takes no `value`.
        taken = inspect.signature(optimizer.update).parameters.values()
        if not any(each.name == "value" or each.kind is each.VAR_KEYWORD for each in taken):
            optimizer = optax.GradientTransformation(*optimizer)
    return optax.with_extra_args_support(optimizer)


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
    placement.slicing(weights, description.fsdp_axes).warn_of_uneven(weights)
    given = {**_BUILT_IN_SCALARS, **(description.options.scalars or {})}
    scalars = {name: stored_scalar(name, float(value)) for name, value in given.items()}
    shapes = state_shapes(description, placement, weights)

    def placed(value: Any, like: jax.ShapeDtypeStruct, reuse: bool = False) -> jax.Array:
        may_stay = reuse and isinstance(value, jax.Array) and value.dtype == like.dtype
        if may_stay and value.sharding.is_equivalent_to(like.sharding, value.ndim):
            return jax.device_put(value, like.sharding)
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
        opt_state=jax.jit(functools.partial(placement.over_state, first, {}), out_shardings=shardings)(step, params),
        ema=shapes.ema and all_placed(weights, shapes.ema),
        loss_scale=jax.tree.map(placed, description.options.numbers.first_loss_scale(), shapes.loss_scale),
        scalars=all_placed(scalars, shapes.scalars),
    )


def _require_narrow_integers(name: str, weight: Any) -> None:
    if isinstance(weight, int | np.ndarray | np.integer) and (array := np.asarray(weight)).dtype.kind in "iu":
        narrow = jax.dtypes.canonicalize_dtype(array.dtype)
        if narrow != array.dtype and (array.astype(narrow) != array).any():
            raise InputError(f'The model\'s {name!r} holds integers beyond 32 bits. Use precision="float64" for them.')
