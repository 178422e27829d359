"""The parts of one step. Each has a loss, an optimizer and the parameters that it updates."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import optax

from jaxpar._errors import InputError
from jaxpar._trees import PyTree
from jaxpar.steps._context import UserFunction, with_context
from jaxpar.steps._model import Architecture, Learners, Weights, architecture_of


@dataclass(frozen=True)
class Phase:
    """
    Attributes:
        name: None for the only phase of a plain loss function.
        number: Its place in the step.
    """

    name: str | None
    number: int
    loss: UserFunction
    optimizer: optax.GradientTransformationExtraArgs
    learners: Learners

    def own_state(self, opt_state: PyTree) -> PyTree:
        return opt_state if self.name is None else opt_state[self.name]

    def with_own_state(self, opt_state: PyTree, own: PyTree) -> PyTree:
        return own if self.name is None else {**opt_state, self.name: own}


def take_apart(model: Any, optimizer: Any, loss: Any, trainable: Any) -> tuple[Architecture, tuple[Phase, ...]]:
    """Reads a trainer's arguments, which are either one of each or three dicts with the same keys."""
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
    return architecture, phases


def eval_losses(phases: tuple[Phase, ...], eval_loss: Any) -> dict[str | None, UserFunction]:
    """What evaluation runs, by phase. A dict replaces the losses that it names, and a function all of them."""
    if eval_loss is not None and not isinstance(eval_loss, Mapping):
        return {None: with_context(eval_loss, "eval_loss")}
    own = {name: with_context(fn, "eval_loss") for name, fn in (eval_loss or {}).items()}
    if unknown := [name for name in own if name not in [phase.name for phase in phases]]:
        raise InputError(f"eval_loss names the phases {unknown}, which loss doesn't have. Use its keys, or a function.")
    return {phase.name: own.get(phase.name, phase.loss) for phase in phases}


def first_optimizer_state(phases: tuple[Phase, ...], params: Weights) -> PyTree:
    opt_state: PyTree = {}
    for phase in phases:
        opt_state = phase.with_own_state(opt_state, phase.optimizer.init(phase.learners.as_tree(params)))
    return opt_state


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
