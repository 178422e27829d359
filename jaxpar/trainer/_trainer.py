"""`Trainer`, through which users train, evaluate, predict, save and restore."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from jaxpar import cluster
from jaxpar._errors import InputError, check_choice, check_count, check_kind, check_seed
from jaxpar.auto import Choice
from jaxpar.backend import source_of_bits
from jaxpar.cluster import log_to_console, require_joined
from jaxpar.data import Collate, Feed, Limit, Processes, Sampler, Workers, quick_fingerprint, training_source
from jaxpar.metrics import Totals
from jaxpar.optim import settings_of
from jaxpar.parallel import Batch
from jaxpar.report import Callbacks, Logbook, Loggable, Profile, own_record
from jaxpar.runs import Checkpoints, History, constants_of, starting
from jaxpar.steps import (
    StepDescription,
    StepOptions,
    TrainState,
    is_builder,
    shown_scalars,
    stored_scalar,
    takes_step_options,
)
from jaxpar.storage import Location, PathLike, strict_json
from jaxpar.trainer._engine import Engine
from jaxpar.trainer._fit import Fit, progress_of
from jaxpar.trainer._identity import agree_on_setup, describe, trace_losses
from jaxpar.trainer._journal import Journal
from jaxpar.trainer._passes import Pass
from jaxpar.trainer._room import Room, built_to_fit, first_state, first_steps, limit_of
from jaxpar.trainer._run import Run
from jaxpar.trainer._tolerance import Tolerance, Unreadable
from jaxpar.trainer._validation import Timetable, Validation


class Trainer:
    """Trains, evaluates and predicts with the same result on any number of devices and hosts.

    With several hosts, all of them make the trainer and call its methods, in the same order.

    Args:
        model: An `nnx.Module`, a Linen `module.bind(variables)`, an Equinox module or `(module, state)`, or a
            pytree of parameters. It is copied; read the trained one from `.model`. Or a function of no arguments
            that makes one, which "fsdp" runs in slices.
        optimizer: An optax transformation. It is passed `value=loss`.
        loss: `loss(model, batch[, ctx])`, returning `terms` or `(terms, metrics)` with one value per example.
            For several networks, make it, `optimizer` and `trainable` dicts with the same keys: a step then runs these
            phases in this dict's order on one batch, and each sees the updates before it.
        out: The run folder, or an s3:// or gs:// address. If it holds a run, the trainer starts from its latest
            checkpoint. None writes nothing.
        start_from: Another run, or one of its `checkpoints/STEP`. This one takes its weights, average and optimizer
            state where names and shapes match, and counts its steps from 0. Ignored once `out` has a checkpoint.
        devices: A count or a list; by default all.
        workers: Threads that load batches, or `jaxpar.data.Processes(n)`. By default none for arrays in memory, and
            one thread for other data.
        callbacks: See `jaxpar.Callback`.
        checkpoints: When to save and what to keep.
        eval_loss: Replaces `loss` in evaluation. With phases, a dict replaces only those that it names.
        tolerance: Limits on non-finite steps and unreadable examples.
        metadata: Anything that JSON can hold, kept in the run's `config.json`.
        quiet: Shows warnings only.
    """

    @takes_step_options
    def __init__(
        self,
        model: Any,
        optimizer: optax.GradientTransformation | Mapping[str, optax.GradientTransformation],
        loss: Callable[..., Any] | Mapping[str, Callable[..., Any]],
        *,
        out: PathLike | None = None,
        start_from: PathLike | None = None,
        devices: int | Sequence[Any] | None = None,
        workers: Workers = None,
        callbacks: Iterable[Any] = (),
        checkpoints: Checkpoints | None = None,
        eval_loss: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
        tolerance: Tolerance | None = None,
        metadata: Any = None,
        quiet: bool = False,
        **options: Any,
    ) -> None:
        """The docstring of the class describes the arguments, apart from the step's options."""
        require_joined()
        log_to_console()
        step = StepOptions.of(options)
        if not isinstance(workers, Processes):
            check_count("workers", workers, 0, optional=True)
        check_kind("checkpoints", checkpoints, Checkpoints)
        check_kind("tolerance", tolerance, Tolerance)
        checkpoints, tolerance = checkpoints or Checkpoints(), tolerance or Tolerance()
        strict_json(metadata)
        self._callbacks = Callbacks(callbacks, self)
        self._fit: Fit | None = None
        self._unreadable: dict[int, str] = {}

        placement, folder = step.placement(devices), None if out is None else Location.of(out)
        limit = limit_of(step, placement)
        describe_step = functools.partial(StepDescription.of, optimizer=optimizer, loss=loss, options=step)
        model, origin = (
            built_to_fit(model, describe_step, step, placement, limit) if is_builder(model) else (model, None)
        )
        self._description = description = describe_step(model)
        weights = description.architecture.weights_of(model)
        steps = first_steps(description, placement, weights, limit, eval_loss)
        state = first_state(steps, weights, step, owned=origin is not None)
        self._engine = Engine(steps, state, Room(description, limit, eval_loss), tolerance, workers, quiet)

        settings = {
            **step.settings(),
            **(source_of_bits(placement.devices[0]) if step.exact else {}),
            "devices": len(placement.devices),
            "device_kind": placement.devices[0].device_kind,
            "processes": cluster.world_size(),
            "checkpoints": dataclasses.asdict(checkpoints),
            "tolerance": dataclasses.asdict(tolerance),
        }
        watched = {"on_step callbacks": self._callbacks.has("on_step")}
        agree_on_setup(settings | watched, folder, state, origin or weights)
        settings["workers"] = repr(workers) if isinstance(workers, Processes) else workers
        optimizers = {phase.name: settings_of(phase.optimizer) for phase in description.phases}
        settings["optimizer"] = optimizers.get(None, optimizers)
        self._logbook = Logbook(folder, self._callbacks, {**settings, "metadata": metadata}, quiet=quiet)
        self._run: Run | None = None
        if folder:
            trace = functools.partial(trace_losses, self._engine, eval_loss is not None)
            own = describe(description, model, settings, metadata)
            self._run = Run(folder, checkpoints, own, trace, constants_of(state), self._logbook)
        history = self._run.history if self._run else History(None)
        self._journal = Journal(tolerance, history, self._logbook.add, quiet=quiet)
        del model, weights, state  # A restore lets go of the first state before it reads the next.
        if self._run and self._run.newest is not None:
            self.restore("latest")
            self._engine.say("Resuming %s from step %d.", out, self.step)
        elif start_from is not None:
            with step.numbers.scope():
                self._engine.replace_state(starting(start_from, self._engine.state, self._engine.say))

    def fit(
        self,
        data: Any,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        val: Any = None,
        shuffle: bool = True,
        drop_last: bool = False,
        sampler: Sampler | None = None,
        collate: Collate | None = None,
        val_sampler: Sampler | None = None,
        log_every: int = 50,
        val_every_steps: int | None = None,
        val_every_epochs: int | None = 1,
        profile: tuple[int, int] | None = None,
    ) -> list[dict[str, float]]:
        """Trains until the run has `epochs` or `steps` in all, whichever comes first, so a second call continues.

        On SIGTERM or Ctrl-C, it finishes the step, saves, and exits the process with status 143 or 130.

        Args:
            data: A dict of equally long arrays, anything with `__len__` and `__getitem__`, a mixture, or an iterable.
            val: Data, a function `fn(trainer) -> dict`, or a dict of several of those by name. It is scored at the
                intervals and at the end.
            sampler: `sampler(seed, epoch)` gives one array of indices per step. It overrides `shuffle` and `drop_last`.
            collate: Joins a list of examples into arrays of one of a few shapes; also used for `val`.
            log_every: The steps between lines of `metrics.jsonl`.
            profile: The first and the last step to trace with JAX's profiler, into the run's `tensorboard/`.

        Returns:
            The whole run's history: one dict per epoch or validation, with "step", "epoch" (from 1), the epoch's
            training means, and the validation's results as "val/NAME". An epoch that the run ends inside has one too.
        """
        self._description.require_parameters()
        engine, limit = self._engine, Limit(epochs, steps)
        timetable = Timetable(log_every, val_every_steps, val_every_epochs)
        source = self._source(data, sampler)
        schedule = engine.training_schedule(source, shuffle=shuffle, drop_last=drop_last, sampler=sampler)
        loader = functools.partial(engine.loader, source, schedule, collate)
        fingerprints, validation = {"data": lambda: quick_fingerprint(source)}, None
        if val is None:
            self._callbacks.warn_if_unvalidated()
        else:
            ema = (average := self._description.options.ema) is not None and average.validate
            evaluate = functools.partial(self.evaluate, sampler=val_sampler, collate=collate, ema=ema)
            validation = Validation(val, lambda fn: fn(self), evaluate, ema)
            fingerprints["validation"] = validation.fingerprint
        journal = self._journal
        self._fit = Fit(
            *(engine, journal, self._run, self._logbook, self._callbacks, timetable, validation),
            new_feed=lambda: Feed(schedule, loader(), limit, engine.step, journal.position),
            profile=None if profile is None else Profile(profile, self._run.folder if self._run else None),
        )
        try:
            self._fit(fingerprints)
        finally:
            self._fit = None
        self._unreadable = journal.unreadable.reasons
        return journal.history()

    def evaluate(
        self,
        data: Any,
        *,
        batch_size: int | None = None,
        sampler: Sampler | None = None,
        collate: Collate | None = None,
        ema: bool = False,
    ) -> dict[str, float]:
        """Scores each example once: "loss", each term and metric, and "examples". Every host gets the same.

        `batch_size` replaces the trainer's for this pass. With no gradients to keep, a larger one often fits.
        """
        each_once = Pass(self._engine, data, batch_size, sampler, collate)
        self._unreadable = each_once.unreadable.reasons
        return each_once.evaluate(self._state_for(ema))

    def predict(
        self,
        data: Any,
        fn: Callable[..., Any],
        *,
        out: PathLike | None = None,
        batch_size: int | None = None,
        sampler: Sampler | None = None,
        collate: Collate | None = None,
        ema: bool = False,
        seed: int | None = None,
    ) -> Any:
        """Runs `fn(model, batch[, ctx])` and returns its arrays with one row per example, in input order.

        With `out`, it streams the rows to that folder, resumes there after a kill, and returns `load_predictions(out)`.
        `seed` replaces the trainer's for `ctx.keys` and for `data.map`, to draw other samples without recompiling.
        `batch_size` replaces the trainer's for this pass.
        """
        if seed is not None:
            check_seed(seed)
        each_once = Pass(self._engine, data, batch_size, sampler, collate, seed)
        self._unreadable = each_once.unreadable.reasons
        if out is None:
            return each_once.predict(self._state_for(ema), fn)
        return each_once.predict_into(Location.of(out), self._state_for(ema), fn)

    def restore(self, checkpoint: str | int = "latest") -> None:
        """Goes back to "latest", "best" or a step: weights, optimizer, history and callbacks alike.

        From a callback, on every host, it is a rollback: `fit` goes on from there.
        """
        if self._run is None:
            raise InputError("This trainer has no run folder to restore from. Make it with out=.")
        with self._fit.rolling_back() if self._fit else contextlib.nullcontext(), self._engine.precision.scope():
            # A callback doesn't mean the save that this very step's validation began with.
            unsettled = self.step if self._fit and self._fit.provisional == self.step else None
            read, progress = self._run.find(checkpoint, self._engine.state, but=unsettled)
            self._engine.replace_state(read)
            self._journal.load(progress)
            self._callbacks.load_state(progress["callbacks"])

    def save(self) -> None:
        """Writes a checkpoint of `state`, and returns when it is final. Call it on every host, also from a callback."""
        if self._run is None:
            raise InputError("This trainer has no run folder to save into. Make it with out=.")
        if self._fit:
            return self._fit.save_now()
        with self._run.claimed({}, {}):
            self._run.begin(self.step, self.epoch, rewinds=False)
            self._run.save(self._engine.state, None, progress_of(self._journal, self._callbacks), wait=True)

    def log(self, values: Mapping[str, Loggable]) -> None:
        """Records numbers, text and images of your own at the present step, in the report, TensorBoard and trackers.

        An image is a PIL image, or an array `[height, width]` or `[height, width, channels]` of floats from 0 to 1 or
        integers from 0 to 255. A list or a batch of images becomes one grid. On several hosts, only the values that
        rank 0 passes are recorded.
        """
        record = own_record(values, self.step)
        if self._fit:
            return self._logbook.add("log", record)
        with self._run.claimed_alone(self.step) if self._run and cluster.rank() == 0 else contextlib.nullcontext():
            self._logbook.add("log", record)
        self._logbook.deliver(self._callbacks.call)

    def stop(self) -> None:
        """Ends `fit` on all hosts after this step, with a checkpoint. A callback on any one host may call it."""
        if self._fit:
            self._fit.stop_asked = True

    def set_scalar(self, name: str, value: float) -> None:
        """Sets a checkpointed number that the step reads, without recompiling. Call it on every host.

        Args:
            name: "lr_scale" multiplies every update. "batch_norm_momentum" overrides that of all batch norms (Flax's
                convention; NaN gives each its own back). Others must be declared in the trainer's `scalars`.
        """
        state = self._engine.state
        check_choice("scalar", name, state.scalars)
        value = stored_scalar(name, np.asarray(value).item())
        with self._engine.precision.scope():
            placed = self._engine.placement.replicate(np.asarray(value, state.scalars[name].dtype))
        self._engine.advance(dataclasses.replace(state, scalars={**state.scalars, name: placed}))

    @property
    def settings(self) -> dict[str, Any]:
        """How the step runs at present, as arguments of `Trainer`. Under "auto", the first batch decides them."""
        return Choice.of(self._engine.steps.forward).settings(
            self._description.options, len(self._engine.placement.devices)
        )

    @property
    def scalars(self) -> dict[str, float]:
        on_host = shown_scalars(
            {name: np.asarray(value) for name, value in self._engine.state.scalars.items()}, np.where
        )
        return {name: float(value) for name, value in on_host.items()}

    @property
    def model(self) -> Any:
        """A copy of the current model, in eval mode. Under "fsdp" with several hosts, all must ask together."""
        return self._model_of(self._state_for(ema=False))

    @property
    def ema_model(self) -> Any:
        """Like `model`, with the moving average of the weights."""
        return self._model_of(self._engine.state.averaged())

    @property
    def step(self) -> int:
        """The steps taken, skipped ones too."""
        return self._engine.step

    @property
    def epoch(self) -> int:
        """The epochs that `fit` has finished."""
        return self._journal.epoch

    @property
    def unreadable(self) -> dict[int, str]:
        """The examples that the latest `fit`, `evaluate` or `predict` skipped: the reason by index."""
        return dict(sorted(self._unreadable.items()))

    @property
    def state(self) -> TrainState:
        """The arrays that the steps take. After a loop of your own, assign the last state back."""
        self._engine.state_is_lent = True
        return self._engine.state

    @state.setter
    def state(self, state: TrainState) -> None:
        self._engine.state = state

    @property
    def train_step(self) -> Callable[[TrainState, Batch], tuple[TrainState, Totals]]:
        """The jitted `(state, batch) -> (state, metrics)`. It donates `state`."""
        return self._engine.steps.train

    def eval_step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Totals]:
        """Scores one batch and hands the state back unchanged. Add the metrics of several batches with `+`."""
        return state, self._engine.steps.score(self._engine.steps.for_evaluation(state), batch)

    def batches(
        self,
        data: Any,
        *,
        epoch: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        sampler: Sampler | None = None,
        collate: Collate | None = None,
    ) -> Iterator[Batch]:
        """The padded batches that `fit` would take in one epoch (counted from 0), on the devices."""
        check_count("epoch", epoch, 0)
        source = self._source(data, sampler)
        schedule = self._engine.schedule(source, shuffle=shuffle, drop_last=drop_last, sampler=sampler)
        unreadable = Unreadable(self._engine.tolerance.unreadable_examples)
        self._unreadable = unreadable.reasons
        return self._engine.placed_batches(self._engine.loader(source, schedule, collate), schedule, epoch, unreadable)

    def _source(self, data: Any, sampler: Sampler | None) -> Any:
        stored = self._run.stored_settings.get("files") if self._run else None
        return training_source(data, sampler=sampler, workers=self._engine.workers, stored_files=stored)

    def _state_for(self, ema: bool) -> TrainState:
        return self._engine.state.averaged() if ema else self._engine.steps.for_evaluation(self._engine.state)

    def _model_of(self, state: TrainState) -> Any:
        with self._engine.precision.scope():
            weights = jax.tree.map(self._engine.placement.to_this_host, state.weights)
            return self._description.architecture.ordinary(weights)


def engine_of(trainer: Trainer) -> Engine:
    """Lets `jaxpar.lm.generate` run passes on a trainer's weights where they are."""
    return trainer._engine
