"""The options of a step. `Trainer`, `check` and `plan` all take them, and this is the only list of them.

To add an option, give `StepOptions` a field and a line in its docstring. Traced code reads it from `Forward.options`,
and the run's `config.json` records it.
"""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxpar._errors import InputError, check_choice, check_count, check_kind, check_seed
from jaxpar._jaxpr import LEVELS
from jaxpar.backend import float32_products
from jaxpar.exact import Exact, ExactPlacement
from jaxpar.parallel import STRATEGIES, Devices, Placement

# float32 leaves the layers alone: with float32 weights they compute in float32 anyway.
_COMPUTE_TYPES = {"float32": None, "bfloat16": jnp.bfloat16, "float16": jnp.float16, "float64": jnp.float64}
_GROWTH_INTERVAL = 2000
_LARGEST_SCALE = 2.0**24
Function = TypeVar("Function", bound=Callable[..., Any])

# Marks an option that `config.json` can't hold as it is. `settings` records `exact` by its number of lanes.
_NOT_A_SETTING = {"is_setting": False}


class LossScale(NamedTuple):
    """The factor on a float16 loss. It halves after a skipped step and doubles after 2,000 good ones in a row."""

    factor: Any
    good_steps: Any

    def after(self, applied: jax.Array) -> "LossScale":
        good_steps = jnp.where(applied, self.good_steps + 1, 0)
        grow = good_steps >= _GROWTH_INTERVAL
        factor = jnp.where(applied, jnp.where(grow, self.factor * 2, self.factor), self.factor / 2)
        return LossScale(jnp.clip(factor, 1, _LARGEST_SCALE), jnp.where(grow, 0, good_steps))


@dataclass(frozen=True)
class Precision:
    """The types that a step computes in.

    Attributes:
        name: The option `precision`.
        matmul: JAX's precision for products and convolutions of float32. None leaves JAX's own setting.
    """

    name: str
    matmul: str | None = None

    def __post_init__(self) -> None:
        check_choice("precision", self.name, _COMPUTE_TYPES)
        if self.matmul is not None:
            check_choice("matmul_precision", self.matmul, ("default", "high", "highest"))

    def describe(self, platform: str) -> str:
        if self.name != "float32":
            return self.name
        inputs = float32_products(platform, self.matmul or jax.config.values["jax_default_matmul_precision"])
        return self.name if inputs is None else f"float32 with products in {inputs}"

    def products(self) -> AbstractContextManager[Any]:
        """Sets the precision of products. Steps are traced inside it."""
        return contextlib.nullcontext() if self.matmul is None else jax.default_matmul_precision(self.matmul)

    @property
    def compute_type(self) -> DTypeLike | None:
        return _COMPUTE_TYPES[self.name]

    def first_loss_scale(self) -> LossScale | None:
        return LossScale(np.float32(2**15), np.int32(0)) if self.name == "float16" else None

    def stored_type(self, weight: Any, *, frozen: bool = False) -> np.dtype:
        """Floats are kept in at least float32, where small updates survive. Frozen weights keep their own type."""
        dtype = weight.dtype if hasattr(weight, "dtype") else np.asarray(weight).dtype
        if jnp.issubdtype(dtype, jnp.floating) and (self.name == "float64" or not frozen):
            dtype = np.float64 if self.name == "float64" or dtype == np.float64 else np.float32
        return jax.dtypes.canonicalize_dtype(dtype)

    def scope(self) -> AbstractContextManager[Any]:
        """float64 is switched on only around jaxpar's own work, so the rest of the program keeps its types."""
        return jax.enable_x64(True) if self.name == "float64" else contextlib.nullcontext()

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except TypeError as error:
            if self.compute_type is not None and self.name in str(error):
                error.add_note(
                    f"precision={self.name!r} makes layers, or a plain pytree's weights, {self.name}, but never casts "
                    "the batch. Cast the input, or the loop's carry, to the type that it meets."
                )
            raise


@dataclass(frozen=True)
class Ema:
    """An exponential moving average of the weights and batch statistics, updated at every applied step.

    Attributes:
        decay: The share of the old average that each step keeps. It may be a schedule: a function of the number of
            updates so far, as optax's are. The average starts at the initial weights.
        validate: Whether `fit` scores the average on `val`, instead of the weights themselves.
    """

    decay: float | Callable[[Any], Any] = 0.999
    validate: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.decay) and not 0 <= self.decay < 1:
            raise InputError(f"The EMA's decay must be at least 0 and below 1, not {self.decay}.")

    def _setting(self) -> dict[str, Any]:
        """Describes a schedule by some of its values, and refuses one that leaves the range from 0 to 1."""
        if not callable(self.decay):
            return dataclasses.asdict(self)
        steps = np.int32(0), *10 ** np.arange(1, 7, dtype=np.int32)
        values = {f"at step {step}": round(float(self.decay(step)), 6) for step in steps}
        if wrong := [f"{value} {where}" for where, value in values.items() if not 0 <= value <= 1]:
            raise InputError(f"The EMA's decay must stay between 0 and 1, but its schedule gives {wrong[0]}.")
        return {"decay": values, "validate": self.validate}


@dataclass(frozen=True, kw_only=True, eq=False)
class StepOptions:
    """These options say what a step computes, and how.

    Args:
        batch_size: The number of examples in one step, on all devices together.
        strategy: "sharded" and "pmap" keep a copy of the weights on each device, and "fsdp" splits them. "auto" chooses
            the cheapest split that fits, and also `fsdp_group`, `remat` and `accumulate` if you leave them out.
        memory: The bytes that a step may use on one device. By default it is the device's own limit; a CPU has none.
        fsdp_group: Splits weights within groups of this many devices, and replicates them across the groups.
        fsdp_axes: The axis that "fsdp" splits, by globs over weight names, such as {"embed": 0, "head": None}. None
            keeps a weight whole. Other weights follow the model's own Flax annotations, or else their shapes.
        exact: `jaxpar.Exact(lanes=8)` gives the same bits on any topology of up to that many devices.
        seed: Decides the order of the examples, their augmentation and the dropout.
        precision: The layers' compute type: "float32", "bfloat16", "float16" (with loss scaling) or "float64".
        matmul_precision: "default", "high" or "highest", for products of float32. A GPU or a TPU keeps all their
            bits only at "highest". None leaves JAX's setting.
        remat: The blocks whose activations are recomputed instead of kept: globs over module names, such as
            "blocks/*", or True to have them found. False recomputes nothing.
        remat_level: What a block keeps: its inputs ("full", the default), also the results of its products ("light"),
            or its inputs in the host's memory ("host").
        accumulate: Into how many microbatches a step's batch is cut.
        ema: `jaxpar.Ema(decay)` keeps a moving average of the weights.
        trainable: Globs over parameter names, such as "head" or "*/bias", or an NNX filter. The other parameters
            get no gradient and no optimizer state.
        after_step: `fn(model[, ctx])`, run inside the step after each applied update. It may write any variable: in
            place for NNX, else by returning the model.
        scalars: Initial values of numbers of your own, which `set_scalar` sets and `ctx.scalars` gives to the loss.
    """

    batch_size: int
    strategy: str = "auto"
    memory: float | None = None
    fsdp_group: int | None = None
    fsdp_axes: Mapping[str, int | None] | None = None
    exact: Exact | None = field(default=None, metadata=_NOT_A_SETTING)
    seed: int = 0
    precision: str = "float32"
    matmul_precision: str | None = None
    remat: bool | str | Sequence[str] | None = None
    remat_level: str | None = None
    accumulate: int | None = None
    ema: Ema | None = None
    trainable: Any = field(default=None, metadata=_NOT_A_SETTING)
    after_step: Callable[..., Any] | None = field(default=None, metadata=_NOT_A_SETTING)
    scalars: Mapping[str, float] | None = field(default=None, metadata=_NOT_A_SETTING)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "StepOptions":
        """Reads the keyword arguments that a user gave, and names the nearest option for a mistyped one."""
        for name in given:
            check_choice("option", name, [each.name for each in dataclasses.fields(cls)])
        return cls(**given)

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size)
        check_count("accumulate", self.accumulate, optional=True)
        check_choice("strategy", self.strategy, ("auto", *STRATEGIES))
        if self.memory is not None and not (isinstance(self.memory, Real) and 1 < float(self.memory) < math.inf):
            raise InputError(f"memory must be a number of bytes, such as 40e9, not {self.memory!r}.")
        if self.remat_level is not None:
            check_choice("remat_level", self.remat_level, LEVELS)
            if not self.remat and (self.remat is not None or self.strategy != "auto" or self.exact):
                raise InputError("remat_level says what recomputed blocks keep, but none is. Give remat=True too.")
        check_seed(self.seed)
        check_kind("exact", self.exact, Exact)
        check_kind("ema", self.ema, Ema)
        Precision(self.precision, self.matmul_precision)
        for name in ("batch_size", "accumulate", "seed", "memory"):  # They may be NumPy's numbers.
            object.__setattr__(self, name, None if (value := getattr(self, name)) is None else int(value))

    @property
    def numbers(self) -> Precision:
        """The types that the step computes in."""
        return Precision(self.precision, self.matmul_precision)

    @property
    def splits(self) -> bool:
        """Whether these options ask for split weights."""
        return self.strategy == "fsdp" or (self.strategy == "auto" and self.fsdp_group is not None)

    def placement(self, devices: Devices) -> Placement:
        """Under "auto", it is the placement of the step as it is, before anything has been chosen."""
        strategy = self.strategy if self.strategy != "auto" else "fsdp" if self.splits else "sharded"
        arguments = strategy, devices, self.batch_size, self.accumulate or 1, self.fsdp_group, bool(self.remat)
        return Placement(*arguments) if self.exact is None else ExactPlacement(self.exact, *arguments)

    def settings(self) -> dict[str, Any]:
        """The options as `config.json` records them."""
        plain = {x.name: getattr(self, x.name) for x in dataclasses.fields(self) if x.metadata != _NOT_A_SETTING}
        plain["accumulate"] = self.accumulate or 1
        return plain | {"lanes": self.exact and self.exact.lanes, "ema": self.ema and self.ema._setting()}


def takes_step_options(function: Function) -> Function:
    """Shows the options in place of `**options` in the function's signature, and adds them to its `help()`."""
    signature = inspect.signature(function)
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    options = inspect.signature(StepOptions).parameters.values()
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *options])
    function.__doc__ = f"{inspect.cleandoc(function.__doc__ or '')}\n\n{inspect.cleandoc(StepOptions.__doc__ or '')}"
    return function
