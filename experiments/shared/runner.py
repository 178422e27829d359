"""`train`, `eval`, `predict`, `check` and `plan`, for any experiment."""

import dataclasses
import json
import logging
import math
import os
import reprlib
import tempfile
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx

import jaxpar
from experiments.shared import catalog
from experiments.shared.config import holds_results, saved_values, typed_values
from experiments.shared.experiment import Experiment, RunLength
from experiments.shared.settings import Settings

log = logging.getLogger("jaxpar.experiments")

MOST_EMULATED_DEVICES = 64  # Each costs threads, so a mistyped count would stall the machine.
_DEVICES_TO_CHECK = 4
_STEP_SETTINGS = ("batch_size", "strategy", "fsdp_group", "seed", "precision", "matmul_precision", "remat")
_STEP_OPTIONS = ("sampler", "collate", "trainable", "scalars", "ema", "after_step")
_XLA_COUNT_FLAG = "xla_force_host_platform_device_count"


def run(name: str, command: str, given: dict[str, Any]) -> dict[str, Any]:
    """Runs a command with the settings that the user gave, and returns what to print."""
    settings = catalog.settings_type(name)(**given)
    settings.require_positive("devices")
    _start_jax(settings, settings.devices)
    _require_devices(settings.devices)
    experiment_type = _experiment_type(name)
    out = None if settings.out is None else Path(settings.out).expanduser()
    if command == "train":
        return _train(name, experiment_type(settings), out)

    if out is None:
        experiment, model = _from_weights(experiment_type, settings)
    else:
        experiment, model = _from_run(name, experiment_type, given, out)
    settings = experiment.settings
    # This trainer knows nothing of the run's folder, so it can't change it.
    trainer = _trainer(experiment, model, optax.identity(), accumulate=min(settings.accumulate, settings.batch_size))
    if command == "eval":
        return experiment.evaluate(trainer, experiment.test_data())
    folder = _predictions_folder(settings, out)
    return experiment.predict(trainer, folder) | {"predictions": str(folder)}


def check(name: str, given: dict[str, Any]) -> jaxpar.CheckReport:
    """Checks the run's first batch as its last step would take it, since a loss may add terms as the run goes on."""
    settings = dataclasses.replace(catalog.settings_type(name)(**given), out=None)
    _start_jax(settings, settings.devices or _DEVICES_TO_CHECK)
    experiment, train, length, options = _before_training(name, settings)
    return jaxpar.check(
        experiment.initial_model(nnx.Rngs(settings.seed)),
        experiment.loss,
        train,
        optimizer=experiment.optimizer(length),
        devices=settings.devices,
        step=length.steps - 1,
        **options,
    )


def plan(name: str, given: dict[str, Any]) -> jaxpar.Plan:
    """Compiles the run's first step for `--hardware`."""
    settings = dataclasses.replace(catalog.settings_type(name)(**given), out=None)
    jaxpar.init(devices="cpu")
    experiment, train, length, options = _before_training(name, settings)
    return jaxpar.plan(
        lambda: experiment.model(nnx.Rngs(settings.seed)),
        experiment.optimizer(length),
        experiment.loss,
        train,
        hardware=str(settings.hardware),
        **options,
    )


def _before_training(name: str, settings: Settings) -> tuple[Experiment[Any], Any, RunLength, dict[str, Any]]:
    """The experiment, its training data, the run's length, and the options that decide a step."""
    experiment = _experiment_type(name)(settings)
    experiment.facts = json.loads(json.dumps(experiment.facts))
    train, fit_options = experiment.train_data(), experiment.fit_options()
    own = fit_options | experiment.trainer_options()
    options = {key: getattr(settings, key) for key in (*_STEP_SETTINGS, "accumulate")}
    options |= {key: own[key] for key in _STEP_OPTIONS if key in own}
    return experiment, train, _run_length(settings, train, fit_options), options


def _experiment_type(name: str) -> type[Experiment[Any]]:
    return catalog.subclass_in(f"experiments.{name}.experiment", Experiment)  # type: ignore[type-abstract]


def _start_jax(settings: Settings, devices: int | None) -> None:
    """Joins the job, emulating this process's share of `devices`. Accelerators, if present, are used instead."""
    already_set = jax.config.values["jax_num_cpu_devices"] > 0 or _XLA_COUNT_FLAG in os.environ.get("XLA_FLAGS", "")
    share = None if already_set or devices is None else math.ceil(devices / jaxpar.cluster.world_size())
    jaxpar.init(
        cpu_devices=share and min(share, MOST_EMULATED_DEVICES),
        cloud_tpu=settings.cloud_tpu,
        compilation_cache=settings.compilation_cache,
    )


def _require_devices(devices: int | None) -> None:
    if devices is not None and devices > jax.device_count():
        if jax.default_backend() != "cpu":
            cause = "Ask for fewer"
        elif jax.local_device_count() != MOST_EMULATED_DEVICES:
            cause = "That count was set by --cpu-devices, JAX_NUM_CPU_DEVICES or XLA_FLAGS"
        else:
            cause = f"A process emulates at most {MOST_EMULATED_DEVICES}"
        present = f"{jax.device_count()} ({jax.default_backend()})"
        raise jaxpar.InputError(f"--devices asks for {devices} devices, but there are {present}. {cause}.")


def _train(name: str, experiment: Experiment[Any], out: Path | None) -> dict[str, float]:
    settings = experiment.settings
    experiment.facts = json.loads(json.dumps(experiment.facts))
    if out is None:
        log.info("Nothing will be saved: give --out DIR to keep the run.")
    elif holds_results(out):
        _require_same_facts(_saved_metadata(name, out)["facts"], experiment.facts, out)

    if settings.precision.endswith("16") and jax.default_backend() == "cpu":
        log.info("A CPU gains nothing from %s, and may be much faster with --precision float32.", settings.precision)

    # All three are opened now, so that a fault in the test data doesn't wait for the end of training.
    train, val, test = experiment.train_data(), experiment.val_data(), experiment.test_data()
    fit_options = experiment.fit_options()
    trainer = _trainer(
        experiment,
        lambda: experiment.initial_model(nnx.Rngs(settings.seed)),
        experiment.optimizer(_run_length(settings, train, fit_options)),
        out=out,
        accumulate=settings.accumulate,
        checkpoints=jaxpar.Checkpoints(
            every_steps=settings.save_every_steps,
            every_epochs=settings.save_every_epochs,
            every_minutes=settings.save_every_minutes,
            **experiment.checkpoint_options(),
        ),
        metadata={"experiment": name, "settings": saved_values(settings), "facts": experiment.facts},
    )
    trainer.fit(
        train,
        epochs=settings.epochs,
        steps=settings.steps,
        val=val,
        log_every=settings.log_every,
        val_every_steps=settings.eval_every_steps,
        val_every_epochs=None if settings.eval_every_steps else settings.eval_every_epochs,
        profile=settings.profile,
        **fit_options,
    )
    if out is not None:
        log.info("Curves and results: %s", out / "report.html")
    return experiment.evaluate(trainer, test)


def _from_weights(experiment_type: type[Experiment[Any]], settings: Settings) -> tuple[Experiment[Any], nnx.Module]:
    experiment = experiment_type(settings, {})
    experiment.facts = json.loads(json.dumps(experiment.pretrained_facts()))
    return experiment, experiment.initial_model(nnx.Rngs(settings.seed))


def _from_run(
    name: str, experiment_type: type[Experiment[Any]], given: dict[str, Any], out: Path
) -> tuple[Experiment[Any], nnx.Module]:
    if given.get("weights"):
        if not (out / "config.json").exists():
            raise jaxpar.InputError(
                f"{out} holds no run. To use --weights alone, leave out --out; predict writes to --predictions."
            )
        log.info("Using the weights of the run in %s. To use --weights as they are, leave out --out.", out)
    saved, settings_type = _saved_metadata(name, out), catalog.settings_type(name)
    inherited = typed_values(saved["settings"], settings_type, origin=f"the run in {out}")
    if saved_values(settings_type(**inherited | given))["data"] != inherited["data"]:
        own = (*settings_type.PARTS_OF_DATA, "encoding")
        inherited = {name: value for name, value in inherited.items() if name not in own}
    settings = settings_type(**inherited | given)
    settings.check()
    experiment = experiment_type(settings, saved["facts"])
    return experiment, jaxpar.load_weights(experiment.model(nnx.Rngs(settings.seed)), out, settings.checkpoint)


def _trainer(
    experiment: Experiment[Any], model: Any, optimizer: optax.GradientTransformation, **options: Any
) -> jaxpar.Trainer:
    settings = experiment.settings
    workers = experiment.default_workers() if settings.workers is None else settings.workers
    return jaxpar.Trainer(
        model,
        optimizer,
        experiment.loss,
        devices=settings.devices,
        workers=jaxpar.data.Processes(workers or 1) if settings.worker_processes else workers,
        tolerance=jaxpar.Tolerance(unreadable_examples=settings.skip_unreadable),
        **{key: getattr(settings, key) for key in _STEP_SETTINGS},
        **options,
        **experiment.trainer_options(),
    )


def _run_length(settings: Settings, train: Any, fit_options: dict[str, Any]) -> RunLength:
    if fit_options.get("sampler") is not None:
        steps_per_epoch = len(fit_options["sampler"](settings.seed, 0))
    elif not hasattr(train, "__len__"):  # A mixture has no epochs.
        steps_per_epoch = settings.steps or 1
    else:
        examples = len(jax.tree.leaves(train)[0]) if isinstance(train, dict) else len(train)
        steps_per_epoch = (math.floor if fit_options.get("drop_last") else math.ceil)(examples / settings.batch_size)
    steps_per_epoch = max(steps_per_epoch, 1)  # An epoch with no step is `fit`'s to refuse.
    steps = settings.steps if settings.epochs is None else settings.epochs * steps_per_epoch
    assert steps is not None
    return RunLength(steps, steps_per_epoch)


def _saved_metadata(name: str, out: Path) -> dict[str, Any]:
    metadata: Any = jaxpar.read_config(out).get("metadata")
    owner = metadata.get("experiment") if isinstance(metadata, dict) else None
    if owner != name:
        maker = f"the {owner} experiment" if owner else "another program"
        raise jaxpar.InputError(f"The run in {out} was made by {maker}, not by {name}. Give another --out.")
    return metadata


def _require_same_facts(saved: dict[str, Any], found: dict[str, Any], out: Path) -> None:
    for key, value in found.items():
        if saved.get(key) != value and key in ("arch", "width", "encoder", "decoder"):
            raise jaxpar.InputError(
                f"The run in {out} has another model: its {key} is {reprlib.repr(saved.get(key))}, not "
                f"{reprlib.repr(value)}. Give the same --weights and model flags, or another --out."
            )
        if saved.get(key) != value:
            raise jaxpar.InputError(
                f"The run in {out} was trained on other data: its {key} were {reprlib.repr(saved.get(key))} "
                f"and are now {reprlib.repr(value)}. Give the same --data, or another --out."
            )


def _predictions_folder(settings: Settings, out: Path | None) -> Path:
    out = out and out.resolve()
    folder = Path(settings.predictions or (f"{out}-predictions" if out else "predictions")).expanduser()
    if out and folder.resolve().is_relative_to(out):
        raise jaxpar.InputError(f"predict leaves the run as it is. Give a --predictions folder outside {out}.")
    if jaxpar.cluster.rank() == 0:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise jaxpar.InputError(f"Can't write to {folder}: {error.strerror}. Give another --predictions.") from None
    return folder
