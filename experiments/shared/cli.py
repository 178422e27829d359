"""`python -m experiments NAME [train|eval|predict|export|check|plan] [FLAGS]`.

A setting comes from the first of: a flag, the `--config` file, the saved run (for `eval` and `predict`), its default.
JAX is imported only once the arguments are known to be good, so help and typing mistakes are answered at once.
"""

import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tyro

import jaxpar
from experiments.shared import catalog
from experiments.shared.config import read_config_file, suggestion
from experiments.shared.settings import Settings, flag

PROGRAM = "python -m experiments"
DEFAULT_EXPERIMENT = "digits"
COMMANDS = {
    "train": "train, or resume the run in --out, then evaluate on the test data (the default)",
    "eval": "evaluate the run in --out, with its saved settings, or else --weights",
    "predict": "write the predictions of the run in --out, or else of --weights",
    "export": "write the model of the run in --out to --to, in its original's layout",
    "check": "test that one train step gives one result on one device and several, padded and not",
    "plan": "compile the train step for --hardware, and tell whether it fits",
}
_SKIP_LIMIT_IN_PYTHON = "Trainer(tolerance=jaxpar.Tolerance(unreadable_examples=N))"
_NON_FINITE_IN_PYTHON = "Trainer(tolerance=jaxpar.Tolerance(non_finite_steps=N))"


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns the exit status: 2 for bad input, 1 for a divergence or a failed check."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments[:1] in (["-h"], ["--help"]):
        print(_overview())
        return 0
    try:
        name, command, given = _parse_together(arguments)

        from experiments.shared import runner

        if command == "check":
            return _show_check(runner.check(name, given), as_json=given.get("json", False))
        if command == "plan":
            return _show_plan(runner.plan(name, given), as_json=given.get("json", False))
        metrics = runner.run(name, command, given)
    except jaxpar.InputError as error:
        return _fail(f"error: {error}".replace(_SKIP_LIMIT_IN_PYTHON, "--skip-unreadable N"), 2)
    except jaxpar.NonFiniteError as error:
        return _fail(f"error: {error}".replace(_NON_FINITE_IN_PYTHON, "--non-finite-steps N"), 1)
    except KeyboardInterrupt:
        return _fail("Interrupted.", 130)
    if jaxpar.cluster.rank() == 0:
        print(_as_json(metrics) if given.get("json") else _as_table(metrics), flush=True)
    return 0


def _show_check(report: "jaxpar.CheckReport", *, as_json: bool) -> int:
    if jaxpar.cluster.rank() == 0:
        print(report, flush=True)
        if as_json:
            print(_as_json({name: getattr(report, name) for name in ("ok", "collectives", "memory_per_device")}))
    return 0 if report.ok else 1


def _show_plan(plan: "jaxpar.Plan", *, as_json: bool) -> int:
    print(plan, flush=True)
    if as_json:
        print(_as_json({name: getattr(plan, name) for name in ("fits", "collectives", "memory_per_device", "memory")}))
    return 0


def _parse_together(arguments: Sequence[str]) -> tuple[str, str, dict[str, Any]]:
    try:
        return parse(arguments)
    except jaxpar.InputError:
        if jaxpar.cluster.world_size() > 1:
            jaxpar.init()  # Only processes that have met can fail with one message.
        raise


def parse(arguments: Sequence[str]) -> tuple[str, str, dict[str, Any]]:
    """The experiment, the command, and the settings that the flags and the config file give."""
    flags = list(arguments)
    name = flags.pop(0) if flags and not flags[0].startswith("-") else DEFAULT_EXPERIMENT
    if name in COMMANDS:
        raise jaxpar.InputError(f"Name the experiment first, as in `{PROGRAM} {DEFAULT_EXPERIMENT} {name}`.")
    _require_known("experiment", name, catalog.names())
    command = flags.pop(0) if flags and not flags[0].startswith("-") else "train"
    _require_known("command", command, list(COMMANDS))

    settings_type = catalog.settings_type(name)
    given = _parse_flags(name, settings_type, flags)
    if given.get("config") is not None:
        given = read_config_file(Path(given["config"]).expanduser(), settings_type) | given
    if command == "plan" and not given.get("hardware"):
        raise jaxpar.InputError("plan needs --hardware, such as h100:8, a100:1024 or v5e:16.")
    if command != "plan" and "hardware" in _named_fields(flags, settings_type):
        raise jaxpar.InputError(f"--hardware is only for plan, as in `{PROGRAM} {name} plan`. A run uses --devices.")
    if command == "export" and not given.get("to"):
        raise jaxpar.InputError("export needs --to: a new folder, or a .safetensors file.")
    if command != "export" and "to" in _named_fields(flags, settings_type):
        raise jaxpar.InputError(f"--to is only for export, as in `{PROGRAM} {name} export --out RUN --to PATH`.")
    if command in ("train", "check", "plan"):
        if given.get("steps") is not None:
            given.setdefault("epochs", None)
        for unused in ("checkpoint", "predictions"):
            if unused in _named_fields(flags, settings_type):
                raise jaxpar.InputError(
                    f"{flag(unused)} is not for training, which resumes from the latest checkpoint."
                )
        settings_type(**given).check()
    elif not given.get("out"):
        _require_weights(command, settings_type, given)
    return name, command, given


def _require_weights(command: str, settings_type: type[Settings], given: dict[str, Any]) -> None:
    """With no run, `eval`, `predict` and `export` work with `--weights`."""
    if not given.get("weights"):
        raise jaxpar.InputError(f"{command} needs a trained run. Give its folder with --out, or give --weights.")
    if given.get("checkpoint") is not None:
        raise jaxpar.InputError("--checkpoint chooses within a run. Give the run with --out, or leave the flag out.")
    settings_type(**given).check()


def _require_known(kind: str, word: str, known: list[str]) -> None:
    if word not in known:
        raise jaxpar.InputError(f"There is no {kind} {word!r}.{suggestion(word, known)} There are: {', '.join(known)}.")


def _parse_flags(name: str, settings_type: type[Settings], flags: list[str]) -> dict[str, Any]:
    wants_help = "-h" in flags or "--help" in flags
    named = [] if wants_help else _named_fields(flags, settings_type)
    parsed = tyro.cli(
        settings_type,
        args=["--help"] if wants_help else flags,
        prog=f"{PROGRAM} {name} [{'|'.join(COMMANDS)}]",
        description=catalog.summary(name),
        config=(tyro.conf.HelptextFromCommentsOff,),
    )
    return {field: getattr(parsed, field) for field in named}


def _named_fields(flags: list[str], settings_type: type[Settings]) -> list[str]:
    """The fields that `flags` mention. A flag must win over a file even when it repeats the default."""
    spellings = {}
    for field in dataclasses.fields(settings_type):
        spellings[flag(field.name)] = field.name
        if isinstance(field.default, bool):
            spellings[flag(f"no_{field.name}")] = field.name
    named = []
    for word in flags:
        if word.startswith("--"):
            spelling = word.partition("=")[0].replace("_", "-")
            if spelling not in spellings:
                hint = suggestion(spelling, spellings) or " --help lists them."
                raise jaxpar.InputError(f"There is no flag {spelling}.{hint}")
            named.append(spellings[spelling])
    return named


def _fail(message: str, status: int) -> int:
    with contextlib.suppress(jaxpar.InputError):  # The launcher's variables may be the bad input.
        if jaxpar.cluster.world_size() > 1:
            # The other processes may be waiting in a collective, and would never learn of this.
            jaxpar.cluster.abort(message, status)
    print(message, file=sys.stderr)
    return status


def _as_json(metrics: Mapping[str, Any]) -> str:
    """Strict JSON has no NaN or infinity, so those become null."""
    return json.dumps(
        {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in metrics.items()},
        allow_nan=False,
    )


def _as_table(metrics: Mapping[str, Any]) -> str:
    width = max(map(len, metrics), default=0)
    return "\n".join(f"{name:<{width}}  {f'{v:.6g}' if isinstance(v, float) else v}" for name, v in metrics.items())


def _overview() -> str:
    return "\n".join(
        [
            f"usage: {PROGRAM} [NAME [{'|'.join(COMMANDS)}]] [FLAGS]",
            f"\nexperiments ({DEFAULT_EXPERIMENT} is the default):",
            *(f"  {name:<10}{catalog.summary(name)}" for name in catalog.names()),
            "\ncommands:",
            *(f"  {command:<10}{meaning}" for command, meaning in COMMANDS.items()),
            f"\n`{PROGRAM} NAME --help` lists an experiment's flags.",
        ]
    )
