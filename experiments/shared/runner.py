"""`train`, `eval`, `predict`, `generate`, `export`, `check` and `plan`, for any experiment."""

import json
import logging
import math
import os
import reprlib
import tempfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx

import jaxpar
from experiments.shared import catalog
from experiments.shared.config import holds_results, saved_values, typed_values
from experiments.shared.experiment import MODEL_FACTS, Experiment, RunLength
from experiments.shared.export import Export
from experiments.shared.settings import Settings
from experiments.shared.weights import Weights

log = logging.getLogger("jaxpar.experiments")

_MOST_EMULATED = 64  # Each device costs threads, so a mistyped count would stall the machine.
_DEVICES_TO_CHECK = 4
# The settings that `Trainer`, `check` and `plan` all take, under the same names.
_STEP = ("batch_size", "accumulate", "strategy", "memory", "fsdp_group", "seed", "precision", "matmul_precision")
# Runs that were stored before one of these facts was recorded have the model that its value here describes.
_FORMER_FACTS: dict[str, dict[str, Any]] = {
    "imagenet": {"layout": None, "view": {}},
    "reid": {"stem_relu": True},
    "video": {"shift_every": 1},
}
_TRACKERS = {"wandb": jaxpar.WandB, "mlflow": jaxpar.MLflow}
_XLA_COUNT_FLAG = "xla_force_host_platform_device_count"


def run(name: str, command: str, given: dict[str, Any]) -> Any:
    """Runs a command with the settings that the user gave. Returns a `CheckReport`, a `Plan`, or numbers by name."""
    settings = catalog.settings_type(name)(**given)
    settings.require_positive("devices")
    if command == "plan":
        jaxpar.init(devices="cpu")
    else:
        _start_jax(settings, settings.devices or (_DEVICES_TO_CHECK if command == "check" else None))
    if command in ("check", "plan"):
        return _examine(command, _for_training(name, given | {"out": None}))
    if (settings.devices or 1) > jax.device_count():
        raise jaxpar.InputError(
            f"--devices asks for {settings.devices} devices, but there are {jax.device_count()} "
            f"({jax.default_backend()}). Ask for fewer. A process emulates at most {_MOST_EMULATED} CPU devices, or "
            "the count that --cpu-devices, JAX_NUM_CPU_DEVICES or XLA_FLAGS has set."
        )
    if command == "train":
        return _train(name, _for_training(name, given))

    experiment, model = _from_weights(name, given) if settings.out is None else _from_run(name, given, settings.out)
    settings = experiment.settings
    if command == "export":
        return _export(name, experiment, model)
    # This trainer knows nothing of the run's folder, so it can't change it.
    trainer = _trainer(
        experiment, model, optax.identity(), accumulate=min(settings.accumulate or 1, settings.batch_size)
    )
    if command == "eval":
        return experiment.evaluate(trainer, experiment.test_data())
    if command == "generate" and (answer := experiment.generate(trainer)):
        return answer
    target = settings.predictions if settings.predicts_to_bucket else _predictions_folder(settings)
    with _staged(str(target), replace=True) as folder:
        return experiment.predict(trainer, folder) | {"predictions": str(target)}


def _examine(command: str, experiment: Experiment[Any]) -> jaxpar.CheckReport | jaxpar.Plan:
    """Runs `check` or `plan` on the step that training would take."""
    settings, train, fit_options = experiment.settings, experiment.train_data(), experiment.fit_options()
    length = _run_length(experiment, train, fit_options)
    options = {"optimizer": experiment.optimizer(length), "loss": experiment.loss, "data": train}
    options |= {k: x for k, x in (_options(experiment) | fit_options).items() if k not in ("callbacks", "drop_last")}
    if command == "plan":
        return jaxpar.plan(lambda: experiment.model(nnx.Rngs(settings.seed)), hardware=settings.hardware, **options)
    model = experiment.initial_model(nnx.Rngs(settings.seed))
    # A loss may add terms as the run goes on, so the first batch is checked as the last step would take it.
    return jaxpar.check(model, devices=settings.devices, step=length.steps - 1, **options)


def _options(experiment: Experiment[Any]) -> dict[str, Any]:
    """Returns the options of the experiment's step, and its callbacks."""
    settings = experiment.settings
    options = {key: getattr(settings, key) for key in _STEP}
    options |= {"remat": settings.remat or bool(settings.remat_level) or None, "remat_level": settings.remat_level}
    return options | {"exact": settings.exact and jaxpar.Exact(settings.exact)} | experiment.trainer_options()


def _trainer(experiment: Experiment[Any], model: Any, optimizer: Any, **options: Any) -> jaxpar.Trainer:
    settings, options = experiment.settings, _options(experiment) | options
    if settings.track and "out" in options:  # Only training has a curve to send.
        options["callbacks"] = [*options.get("callbacks", ()), _TRACKERS[settings.track]()]
    workers = experiment.default_workers() if settings.workers is None else settings.workers
    options["workers"] = jaxpar.data.Processes(workers or 1) if settings.worker_processes else workers
    limits = jaxpar.Tolerance(non_finite_steps=settings.non_finite_steps, unreadable_examples=settings.skip_unreadable)
    return jaxpar.Trainer(model, optimizer, experiment.loss, devices=settings.devices, tolerance=limits, **options)


def _experiment_type(name: str) -> type[Experiment[Any]]:
    return catalog.subclass_in(f"experiments.{name}.experiment", Experiment)  # type: ignore[type-abstract]


def _start_jax(settings: Settings, devices: int | None) -> None:
    """Joins the job. With no accelerator, it emulates this process's share of `devices`, unless a count is set."""
    is_set = jax.config.values["jax_num_cpu_devices"] > 0 or _XLA_COUNT_FLAG in os.environ.get("XLA_FLAGS", "")
    share = None if is_set or not devices else min(math.ceil(devices / jaxpar.cluster.world_size()), _MOST_EMULATED)
    jaxpar.init(cpu_devices=share, cloud_tpu=settings.cloud_tpu, compilation_cache=settings.compilation_cache)


def _train(name: str, experiment: Experiment[Any]) -> dict[str, float]:
    settings, out, facts = experiment.settings, experiment.settings.out, experiment.facts
    if out is None:
        log.info("Nothing will be saved: give --out DIR to keep the run.")
    elif holds_results(out):
        facts = _resumed_facts(name, experiment, out)
    if settings.precision.endswith("16") and jax.default_backend() == "cpu":
        log.info("A CPU gains nothing from %s, and may be much faster with --precision float32.", settings.precision)

    # All three are opened now, so that a fault in the test data doesn't wait for the end of training.
    train, val, test = experiment.train_data(), experiment.val_data(), experiment.test_data()
    fit_options = experiment.fit_options()
    trainer = _trainer(
        experiment,
        lambda: experiment.initial_model(nnx.Rngs(settings.seed)),
        experiment.optimizer(_run_length(experiment, train, fit_options)),
        out=out,
        start_from=settings.start_from,
        checkpoints=jaxpar.Checkpoints(
            every_steps=settings.save_every_steps,
            every_epochs=settings.save_every_epochs,
            every_minutes=settings.save_every_minutes or jaxpar.Checkpoints.every_minutes,
            **experiment.checkpoint_options(),
        ),
        metadata={"experiment": name, "settings": saved_values(settings), "facts": facts},
    )
    if trainer.step == 0:
        experiment.before_training(trainer, test)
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
    experiment.facts = json.loads(json.dumps(experiment.facts))  # As they will come back from the run.
    return experiment


def _implied_settings(name: str, weights: Weights, *, training: bool) -> dict[str, Any]:
    """Returns the settings that decide which model `weights` are for."""
    if weights.experiment != name:
        return _experiment_type(name).settings_in(weights, training=training)
    settings_type = catalog.settings_type(name)
    saved = {key: value for key, value in weights.description["settings"].items() if key in settings_type.MODEL}
    return typed_values(saved, settings_type, origin=str(weights))


def _from_weights(name: str, given: dict[str, Any]) -> tuple[Experiment[Any], nnx.Module]:
    weights, experiment_type = Weights(given["weights"]), _experiment_type(name)
    is_whole = weights.has_our_names and weights.experiment in (name, None)
    if weights.experiment == name:
        experiment = _restored(name, _migrated(weights.description), given, str(weights))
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
    if given.get("weights") and not Weights(out).is_run:
        raise jaxpar.InputError(f"{out} holds no run. To use --weights alone, leave out --out, and see --predictions.")
    saved = _open_run(name, out)
    if given.get("weights"):
        log.info("Using the weights of the run in %s. To use --weights as they are, leave out --out.", out)
        saved["facts"].pop("pretrained", None)  # The flag says where the tokenizer is now.
    experiment = _restored(name, saved, given, f"the run in {out}")
    settings = experiment.settings

    def build() -> nnx.Module:  # Given as a function, it is loaded in slices.
        return experiment.model(nnx.Rngs(settings.seed))

    model: Any = build if settings.strategy in ("auto", "fsdp") else build()
    return experiment, jaxpar.load_weights(model, out, settings.checkpoint)


def _restored(name: str, saved: dict[str, Any], given: dict[str, Any], origin: str) -> Experiment[Any]:
    """Rebuilds the experiment from what a run saved. The flags of this command win over its settings."""
    settings_type, experiment_type = catalog.settings_type(name), _experiment_type(name)
    inherited = typed_values(saved["settings"], settings_type, origin=origin)
    if saved_values(settings_type(**inherited | given))["data"] != inherited.get("data"):
        own = (*settings_type.PARTS_OF_DATA, "encoding")
        inherited = {name: value for name, value in inherited.items() if name not in own}
    settings = settings_type(**inherited | given)
    settings.check()
    return experiment_type(settings, saved["facts"])


def _export(name: str, experiment: Experiment[Any], model: nnx.Module) -> dict[str, Any]:
    settings = experiment.settings
    local = (*settings.PATHS, *settings.PARTS_OF_DATA)  # The file may be passed on, and these mean nothing there.
    kept = {key: value for key, value in saved_values(settings).items() if key not in local}
    facts = experiment.facts if settings.out else experiment.facts | experiment.origin_facts()
    description = {"experiment": name, "settings": kept, "facts": facts}
    if jaxpar.cluster.rank() == 0:
        to = str(settings.to)
        folder, _, file = to.rpartition("/") if "://" in to and Path(to).suffix == ".safetensors" else (to, "", "")
        with _staged(folder, replace=settings.overwrite) as staged:
            experiment.export(model, Export(str(staged / file), settings.overwrite, description))
    return {"export": settings.to}


def _run_length(experiment: Experiment[Any], train: Any, fit_options: dict[str, Any]) -> RunLength:
    settings = experiment.settings
    if fit_options.get("sampler") is not None:
        steps_per_epoch = len(fit_options["sampler"](settings.seed, 0))
    elif settings.epochs is None and not experiment.SCHEDULE_NEEDS_EPOCHS:
        steps_per_epoch = settings.steps
    else:
        examples = len(jax.tree.leaves(train)[0]) if isinstance(train, dict) else len(train)
        steps_per_epoch = (math.floor if fit_options.get("drop_last") else math.ceil)(examples / settings.batch_size)
    steps_per_epoch = max(steps_per_epoch, 1)  # An epoch with no step is `fit`'s to refuse.
    return RunLength(settings.epochs * steps_per_epoch if settings.epochs else settings.steps, steps_per_epoch)


def _open_run(name: str, out: str) -> dict[str, Any]:
    """Returns the settings and the facts that the run in `out` was trained with."""
    metadata: Any = jaxpar.read_config(out).get("metadata")
    owner = metadata.get("experiment") if isinstance(metadata, dict) else None
    if owner != name:
        maker = f"the {owner} experiment" if owner else "another program"
        raise jaxpar.InputError(f"The run in {out} was made by {maker}, not by {name}. Give another --out.")
    return _migrated(metadata)


def _migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """Gives an older run the facts that it lacks. It keeps them when it is resumed, so they are named as "former"."""
    former = {key: x for key, x in _FORMER_FACTS.get(stored["experiment"], {}).items() if key not in stored["facts"]}
    return stored | {"facts": former | stored["facts"], "former": former}


def _resumed_facts(name: str, experiment: Experiment[Any], out: str) -> dict[str, Any]:
    """Refuses a run whose model or data is another. Returns the facts to store, with which an older run stays one."""
    saved = _open_run(name, out)
    experiment.facts |= saved["former"]
    for key, value in experiment.facts.items():
        if saved["facts"].get(key) != value:
            raise jaxpar.InputError(
                f"The run in {out} has {'another model' if key in MODEL_FACTS else 'seen other data'}: it has the "
                f"{key} {reprlib.repr(saved['facts'].get(key))}, not {reprlib.repr(value)}. Give the same --data, "
                "--weights and model flags, or another --out."
            )
    return {key: value for key, value in experiment.facts.items() if key not in saved["former"]}


def _staged(folder: str, *, replace: bool) -> AbstractContextManager[Path]:
    """Gives a folder on a disk as it is, and for one in a bucket a local folder, which is uploaded afterwards."""
    return jaxpar.cluster.writing(folder, replace=replace) if "://" in folder else nullcontext(Path(folder))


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
