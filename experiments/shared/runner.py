"""`train`, `eval`, `predict`, `export`, `check` and `plan`, for any experiment."""

import json
import logging
import math
import os
import reprlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx

import jaxpar
from experiments.shared import catalog
from experiments.shared.config import holds_results, saved_values, typed_values
from experiments.shared.experiment import Experiment, RunLength
from experiments.shared.export import Export
from experiments.shared.settings import Settings
from experiments.shared.weights import Weights

log = logging.getLogger("jaxpar.experiments")

MOST_EMULATED_DEVICES = 64  # Each costs threads, so a mistyped count would stall the machine.
_DEVICES_TO_CHECK = 4
_STEP_SETTINGS = ("batch_size", "strategy", "fsdp_group", "seed", "precision", "matmul_precision", "remat")
_STEP_OPTIONS = ("sampler", "collate", "trainable", "scalars", "ema", "after_step")
_MODEL_FACTS = ("arch", "width", "encoder", "decoder", "pretrained", "layout", "stem_relu", "shift_every")
_TRACKERS = {"wandb": jaxpar.WandB, "mlflow": jaxpar.MLflow}
_XLA_COUNT_FLAG = "xla_force_host_platform_device_count"


def run(name: str, command: str, given: dict[str, Any]) -> dict[str, Any]:
    """Runs a command with the settings that the user gave, and returns what to print."""
    settings = catalog.settings_type(name)(**given)
    settings.require_positive("devices")
    _start_jax(settings, settings.devices)
    _require_devices(settings.devices)
    out = settings.out
    if command == "train":
        return _train(name, _for_training(name, given), out)

    if out is None:
        experiment, model = _from_weights(name, given)
    else:
        experiment, model = _from_run(name, given, out)
    settings = experiment.settings
    if command == "export":
        return _export(name, experiment, model)
    # This trainer knows nothing of the run's folder, so it can't change it.
    trainer = _trainer(experiment, model, optax.identity(), accumulate=min(settings.accumulate, settings.batch_size))
    if command == "eval":
        return experiment.evaluate(trainer, experiment.test_data())
    folder = _predictions_folder(settings)
    return experiment.predict(trainer, folder) | {"predictions": str(folder)}


def check(name: str, given: dict[str, Any]) -> jaxpar.CheckReport:
    """Checks the run's first batch as its last step would take it, since a loss may add terms as the run goes on."""
    settings = catalog.settings_type(name)(**given)
    _start_jax(settings, settings.devices or _DEVICES_TO_CHECK)
    experiment, train, length, options = _before_training(name, given | {"out": None})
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
    settings = catalog.settings_type(name)(**given)
    jaxpar.init(devices="cpu")
    experiment, train, length, options = _before_training(name, given | {"out": None})
    return jaxpar.plan(
        lambda: experiment.model(nnx.Rngs(settings.seed)),
        experiment.optimizer(length),
        experiment.loss,
        train,
        hardware=str(settings.hardware),
        **options,
    )


def _before_training(name: str, given: dict[str, Any]) -> tuple[Experiment[Any], Any, RunLength, dict[str, Any]]:
    """The experiment, its training data, the run's length, and the options that decide a step."""
    experiment = _for_training(name, given)
    settings = experiment.settings
    train, fit_options = experiment.train_data(), experiment.fit_options()
    own = fit_options | experiment.trainer_options()
    options = _step_settings(settings) | {"accumulate": settings.accumulate}
    options |= {key: own[key] for key in _STEP_OPTIONS if key in own}
    return experiment, train, _run_length(settings, train, fit_options), options


def _step_settings(settings: Settings) -> dict[str, Any]:
    exact = None if settings.exact is None else jaxpar.Exact(settings.exact)
    return {key: getattr(settings, key) for key in _STEP_SETTINGS} | {"exact": exact}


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


def _train(name: str, experiment: Experiment[Any], out: str | None) -> dict[str, float]:
    settings = experiment.settings
    trackers = [_TRACKERS[settings.track]()] if settings.track else []
    if out is None:
        log.info("Nothing will be saved: give --out DIR to keep the run.")
    elif holds_results(out):
        saved = _saved_metadata(name, out)["facts"]
        experiment.facts |= {key: value for key, value in experiment.FORMER_FACTS.items() if key not in saved}
        _require_same_facts(experiment.FORMER_FACTS | saved, experiment.facts, out)

    if settings.precision.endswith("16") and jax.default_backend() == "cpu":
        log.info("A CPU gains nothing from %s, and may be much faster with --precision float32.", settings.precision)

    # All three are opened now, so that a fault in the test data doesn't wait for the end of training.
    train, val, test = experiment.train_data(), experiment.val_data(), experiment.test_data()
    fit_options = experiment.fit_options()
    trainer = _trainer(
        experiment,
        lambda: experiment.initial_model(nnx.Rngs(settings.seed)),
        experiment.optimizer(_run_length(settings, train, fit_options)),
        trackers=trackers,
        out=out,
        start_from=settings.start_from,
        accumulate=settings.accumulate,
        checkpoints=jaxpar.Checkpoints(
            every_steps=settings.save_every_steps,
            every_epochs=settings.save_every_epochs,
            every_minutes=settings.save_every_minutes or jaxpar.Checkpoints.every_minutes,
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
        log.info("Curves and results: %s/report.html", out.rstrip("/"))
    return experiment.evaluate(trainer, test)


def _for_training(name: str, given: dict[str, Any]) -> Experiment[Any]:
    weights = Weights(given["weights"]) if given.get("weights") else None
    implied = _implied_settings(name, weights, training=True) if weights else {}
    experiment = _experiment_type(name)(catalog.settings_type(name)(**implied | given), weights=weights)
    experiment.facts = json.loads(json.dumps(experiment.facts))
    return experiment


def _implied_settings(name: str, weights: Weights, *, training: bool) -> dict[str, Any]:
    if weights.experiment != name:
        return _experiment_type(name).settings_in(weights, training=training)
    settings_type = catalog.settings_type(name)
    saved = {key: value for key, value in weights.description["settings"].items() if key in settings_type.MODEL}
    return typed_values(saved, settings_type, origin=str(weights))


def _from_weights(name: str, given: dict[str, Any]) -> tuple[Experiment[Any], nnx.Module]:
    weights, experiment_type = Weights(given["weights"]), _experiment_type(name)
    is_whole = weights.has_our_names and weights.experiment in (name, None)
    if weights.experiment == name:
        experiment = _restored(name, weights.description, given, str(weights))
    elif is_whole:  # Nothing says what it was trained on, so the data must.
        experiment = _for_training(name, given)
    else:
        settings = catalog.settings_type(name)(**_implied_settings(name, weights, training=False) | given)
        experiment = experiment_type(settings, {}, weights)
        experiment.facts = json.loads(json.dumps(experiment.pretrained_facts()))
    rngs = nnx.Rngs(experiment.settings.seed)
    if weights.is_run and is_whole:
        return experiment, jaxpar.load_weights(experiment.model(rngs), weights.location)
    return experiment, weights.fill(experiment.model(rngs)) if is_whole else experiment.initial_model(rngs)


def _from_run(name: str, given: dict[str, Any], out: str) -> tuple[Experiment[Any], nnx.Module]:
    if given.get("weights"):
        if not Weights(out).is_run:
            raise jaxpar.InputError(
                f"{out} holds no run. To use --weights alone, leave out --out; predict writes to --predictions."
            )
        log.info("Using the weights of the run in %s. To use --weights as they are, leave out --out.", out)
    saved = _saved_metadata(name, out)
    if given.get("weights"):  # It says where the tokenizer is now.
        saved["facts"].pop("pretrained", None)
    experiment = _restored(name, saved, given, f"the run in {out}")
    settings = experiment.settings
    return experiment, jaxpar.load_weights(experiment.model(nnx.Rngs(settings.seed)), out, settings.checkpoint)


def _restored(name: str, saved: dict[str, Any], given: dict[str, Any], origin: str) -> Experiment[Any]:
    """The experiment as a run left it, under the flags of this command."""
    settings_type, experiment_type = catalog.settings_type(name), _experiment_type(name)
    inherited = typed_values(saved["settings"], settings_type, origin=origin)
    if saved_values(settings_type(**inherited | given))["data"] != inherited.get("data"):
        own = (*settings_type.PARTS_OF_DATA, "encoding")
        inherited = {name: value for name, value in inherited.items() if name not in own}
    settings = settings_type(**inherited | given)
    settings.check()
    return experiment_type(settings, experiment_type.FORMER_FACTS | saved["facts"])


def _export(name: str, experiment: Experiment[Any], model: nnx.Module) -> dict[str, Any]:
    settings = experiment.settings
    local = (*settings.PATHS, *settings.PARTS_OF_DATA)  # The file may be passed on, and these mean nothing there.
    kept = {key: value for key, value in saved_values(settings).items() if key not in local}
    facts = experiment.facts if settings.out else experiment.facts | experiment.origin_facts()
    description = {"experiment": name, "settings": kept, "facts": facts}
    if jaxpar.cluster.rank() == 0:
        experiment.export(model, Export(str(settings.to), settings.overwrite, description))
    return {"export": settings.to}


def _trainer(
    experiment: Experiment[Any],
    model: Any,
    optimizer: optax.GradientTransformation,
    trackers: Sequence[Any] = (),
    **options: Any,
) -> jaxpar.Trainer:
    settings, own = experiment.settings, dict(experiment.trainer_options())
    own["callbacks"] = [*own.get("callbacks", ()), *trackers]
    workers = experiment.default_workers() if settings.workers is None else settings.workers
    return jaxpar.Trainer(
        model,
        optimizer,
        experiment.loss,
        devices=settings.devices,
        workers=jaxpar.data.Processes(workers or 1) if settings.worker_processes else workers,
        tolerance=jaxpar.Tolerance(
            non_finite_steps=settings.non_finite_steps, unreadable_examples=settings.skip_unreadable
        ),
        **_step_settings(settings),
        **options,
        **own,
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


def _saved_metadata(name: str, out: str) -> dict[str, Any]:
    metadata: Any = jaxpar.read_config(out).get("metadata")
    owner = metadata.get("experiment") if isinstance(metadata, dict) else None
    if owner != name:
        maker = f"the {owner} experiment" if owner else "another program"
        raise jaxpar.InputError(f"The run in {out} was made by {maker}, not by {name}. Give another --out.")
    return metadata


def _require_same_facts(saved: dict[str, Any], found: dict[str, Any], out: str) -> None:
    for key, value in found.items():
        if saved.get(key) != value and key in _MODEL_FACTS:
            raise jaxpar.InputError(
                f"The run in {out} has another model: its {key} is {reprlib.repr(saved.get(key))}, not "
                f"{reprlib.repr(value)}. Give the same --weights and model flags, or another --out."
            )
        if saved.get(key) != value:
            raise jaxpar.InputError(
                f"The run in {out} was trained on other data: its {key} were {reprlib.repr(saved.get(key))} "
                f"and are now {reprlib.repr(value)}. Give the same --data, or another --out."
            )


def _predictions_folder(settings: Settings) -> Path:
    out = settings.local_out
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
