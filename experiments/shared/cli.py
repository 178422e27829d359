"""`python -m experiments NAME [train|eval|predict|generate|export|check|plan] [FLAGS]`.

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
DEFAULT = "digits"
COMMANDS = {
    "train": "train, or resume the run in --out, then evaluate on the test data (the default)",
    "eval": "evaluate the run in --out, with its saved settings, or else --weights",
    "predict": "write the predictions of the run in --out, or else of --weights",
    "generate": "for sft, dpo and grpo: answer --prompt, or else the prompts in --data as predict does",
    "export": "write the model of the run in --out to --to, in its original's layout",
    "check": "test that one train step gives one result on one device and several, padded and not",
    "plan": "compile the train step for --hardware, and tell whether it fits",
}
# The flag that a command needs and no other takes, and what to give it.
_OWN_FLAGS = {
    "plan": ("hardware", "the chips to compile for, such as h100:8, a100:1024 or v5e:16. A run uses --devices"),
    "export": ("to", "a new folder, or a .safetensors file"),
}
# The library's messages name these arguments, for which the experiments have flags.
_AS_FLAGS = {
    "Trainer(tolerance=jaxpar.Tolerance(unreadable_examples=N))": "--skip-unreadable N",
    "Trainer(tolerance=jaxpar.Tolerance(non_finite_steps=N))": "--non-finite-steps N",
}
_SHOWN_AS_JSON = {
    "check": ("ok", "collectives", "memory_per_device"),
    "plan": ("fits", "collectives", "memory_per_device", "memory"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns the exit status: 2 for bad input, 1 for a divergence or a failed check."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments[:1] in (["-h"], ["--help"]):
        print(_overview())
        return 0
    try:
        name, command, given = _parse_together(arguments)

        from experiments.shared import runner

        result = runner.run(name, command, given)
    except (jaxpar.InputError, jaxpar.NonFiniteError) as error:
        return _fail(f"error: {error}", 2 if isinstance(error, jaxpar.InputError) else 1)
    except KeyboardInterrupt:
        return _fail("Interrupted.", 130)
    if jaxpar.cluster.rank() == 0:
        is_report = command in _SHOWN_AS_JSON
        if is_report or not given.get("json"):
            print(result if is_report else _as_table(result), flush=True)
        if given.get("json"):
            shown = {key: getattr(result, key) for key in _SHOWN_AS_JSON[command]} if is_report else result
            print(_as_json(shown), flush=True)
    return int(command == "check" and not result.ok)


def _parse_together(arguments: Sequence[str]) -> tuple[str, str, dict[str, Any]]:
    try:
        return parse(arguments)
    except jaxpar.InputError:
        if jaxpar.cluster.world_size() > 1:
            jaxpar.init()  # Only processes that have met can fail with one message.
        raise


def parse(arguments: Sequence[str]) -> tuple[str, str, dict[str, Any]]:
    """Returns the experiment, the command, and the settings that the flags and the config file give."""
    flags = list(arguments)
    name = flags.pop(0) if flags and not flags[0].startswith("-") else DEFAULT
    if name in COMMANDS:
        raise jaxpar.InputError(f"Name the experiment first, as in `{PROGRAM} {DEFAULT} {name}`.")
    _require_known("experiment", name, catalog.names())
    command = flags.pop(0) if flags and not flags[0].startswith("-") else "train"
    _require_known("command", command, list(COMMANDS))

    settings_type = catalog.settings_type(name)
    if command == "generate" and not hasattr(settings_type, "prompt"):
        raise jaxpar.InputError(f"{name} has no generate command. Use predict.")
    given = flagged = _parse_flags(name, settings_type, flags)
    if given.get("config") is not None:
        given = read_config_file(Path(given["config"]).expanduser(), settings_type) | given
    for owner, (field, meaning) in _OWN_FLAGS.items():
        if command == owner and not given.get(field):
            raise jaxpar.InputError(f"{owner} needs {flag(field)}: {meaning}.")
        if command != owner and field in flagged:
            raise jaxpar.InputError(f"{flag(field)} is only for {owner}, as in `{PROGRAM} {name} {owner}`: {meaning}.")
        if command != owner:
            given.pop(field, None)  # One config file may serve all commands.
    if command in ("train", "check", "plan"):
        if given.get("steps") is not None:
            given.setdefault("epochs", None)
        for unused in flagged.keys() & {"checkpoint", "predictions"}:
            raise jaxpar.InputError(f"{flag(unused)} is not for training, which resumes from the latest checkpoint.")
    elif given.get("out"):
        return name, command, given  # The run's saved settings may complete these, so the runner checks them.
    elif not given.get("weights"):
        raise jaxpar.InputError(f"{command} needs a trained run. Give its folder with --out, or give --weights.")
    elif given.get("checkpoint") is not None:
        raise jaxpar.InputError("--checkpoint chooses within a run. Give the run with --out, or leave the flag out.")
    settings_type(**given).check()
    return name, command, given


def _require_known(kind: str, word: str, known: list[str]) -> None:
    if word not in known:
        raise jaxpar.InputError(f"There is no {kind} {word!r}.{suggestion(word, known)} There are: {', '.join(known)}.")


def _parse_flags(name: str, settings_type: type[Settings], flags: list[str]) -> dict[str, Any]:
    """Returns only the settings that `flags` mention, since a flag wins over a file even if it repeats the default."""
    fields = dataclasses.fields(settings_type)
    spellings = {flag(field.name): field.name for field in fields}
    spellings |= {flag(f"no_{field.name}"): field.name for field in fields if isinstance(field.default, bool)}
    flags = ["--help"] if {"-h", "--help"} & set(flags) else flags
    written = [word.partition("=")[0].replace("_", "-") for word in flags if word.startswith("--")]
    for word in written:
        if word not in (*spellings, "--help"):
            raise jaxpar.InputError(f"There is no flag {word}.{suggestion(word, spellings) or ' --help lists them.'}")
    usage, config = f"{PROGRAM} {name} [{'|'.join(COMMANDS)}]", (tyro.conf.HelptextFromCommentsOff,)
    parsed = tyro.cli(settings_type, args=flags, prog=usage, description=catalog.summary(name), config=config)
    return {spellings[word]: getattr(parsed, spellings[word]) for word in written}


def _fail(message: str, status: int) -> int:
    for argument, its_flag in _AS_FLAGS.items():
        message = message.replace(argument, its_flag)
    with contextlib.suppress(jaxpar.InputError):  # The launcher's variables may be the bad input.
        if jaxpar.cluster.world_size() > 1:
            # The other processes may be waiting in a collective, and would never learn of this.
            jaxpar.cluster.abort(message, status)
    print(message, file=sys.stderr)
    return status


def _as_json(metrics: Mapping[str, Any]) -> str:
    """Strict JSON has no NaN or infinity, so those become null."""
    finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in metrics.items()}
    return json.dumps(finite, allow_nan=False)


def _as_table(metrics: Mapping[str, Any]) -> str:
    width = max(map(len, metrics), default=0)
    return "\n".join(f"{name:<{width}}  {f'{v:.6g}' if isinstance(v, float) else v}" for name, v in metrics.items())


def _overview() -> str:
    lines = [f"usage: {PROGRAM} [NAME [{'|'.join(COMMANDS)}]] [FLAGS]", f"\nexperiments ({DEFAULT} is the default):"]
    lines += [f"  {name:<10}{catalog.summary(name)}" for name in catalog.names()]
    lines += ["\ncommands:", *(f"  {command:<10}{meaning}" for command, meaning in COMMANDS.items())]
    return "\n".join([*lines, f"\n`{PROGRAM} NAME --help` lists an experiment's flags."])
