"""What a step is, on any devices: the model's structure, the phases and the options."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxpar._errors import InputError
from jaxpar._trees import PyTree
from jaxpar.nn import parts_named
from jaxpar.parallel import Axis, Rows
from jaxpar.steps._annotations import chosen_axes
from jaxpar.steps._context import StepContext, UserFunction, with_context
from jaxpar.steps._model import Architecture, Learners, Weights, architecture_of
from jaxpar.steps._objective import read_for_training, with_overflows
from jaxpar.steps._options import StepOptions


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
    return optax.with_extra_args_support(optimizer)
