"""`python -m jaxpar digest` tells whether two runs are the same to the bit, and where they first differ."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tyro

from jaxpar._errors import InputError, shorten
from jaxpar.report import read_records
from jaxpar.runs import Catalog, Snapshot, flat, read_config
from jaxpar.storage import Location

_TIMINGS = ("examples_per_second", "jaxpar/examples_per_second")


def digest(run: str, other: str | None = None, /, checkpoint: str | None = None) -> int:
    """Prints a digest of all arrays of a checkpoint. Given two runs, names the first step and array that differ.

    The exit status is 1 if they differ. It changes nothing.

    Args:
        run: The run folder.
        other: A second run folder, to compare with.
        checkpoint: For one run: latest, which is the default, best or a step.
    """
    if other is None:
        _show(run, Snapshot(run, checkpoint or "latest"))
        return 0
    if checkpoint is not None:
        raise InputError("Two runs are compared at every checkpoint that both have. Leave --checkpoint out.")
    configs = read_config(run), read_config(other)
    checkpoints_differ, logs_differ = _compare_checkpoints(run, other), _compare_logs(run, other)
    if not (checkpoints_differ or logs_differ):
        if checkpoints_differ is None:
            raise InputError(
                f"{run} and {other} have no sound checkpoint of the same step. Train one up to a step that the other "
                "has kept; `python -m jaxpar inspect` lists those."
            )
        return 0
    ours, theirs = map(_settings, configs)
    if names := [name for name in ours if ours[name] != theirs.get(name, ours[name])]:
        values = (f"{name} ({ours[name]!s:.60} and {theirs[name]!s:.60})" for name in names)
        print(f"Their settings differ in {shorten(values, 10)}.")
    if not any(config["settings"].get("lanes") for config in configs):
        print("Neither run is exact, so their rounding follows the topology. See exact= or --exact.")
    return 1


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """All that `config.json` says, flat, without the settings that an experiment repeats in its metadata."""
    settings, metadata = flat(config["versions"] | config["settings"], ""), flat(config["metadata"], "metadata")
    own = {name: value for name, value in metadata.items() if name.rpartition(".")[2] not in settings}
    return settings | own | flat(config["contents"], "")


def _show(run: str, snapshot: Snapshot) -> None:
    print(f"{snapshot.digest}  step {snapshot.step} of {run}")


def _pairs(run: str, other: str) -> Iterator[tuple[Snapshot, Snapshot]]:
    first, second = (Catalog(Location.of(each)).scores().keys() for each in (run, other))
    for step in sorted(first & second):
        with contextlib.suppress(InputError):  # A damaged one has been warned of.
            yield Snapshot(run, step), Snapshot(other, step)


def _compare_checkpoints(run: str, other: str) -> bool | None:
    """Returns whether any checkpoints differ, or None if the runs have none of the same step."""
    same: list[int] = []
    for ours, theirs in _pairs(run, other):
        if names := [x for x in ours.digests | theirs.digests if ours.digests.get(x) != theirs.digests.get(x)]:
            break
        same.append(ours.step)
    else:
        if not same:
            return None
    _show(run, ours)
    _show(other, theirs)
    if not names:
        print(f"All {len(ours.digests)} arrays are the same, at each step that both runs kept: {shorten(same, 6)}.")
        return False
    before = f"They are the same at step {same[-1]}." if same else "No earlier step was kept by both."
    print(f"The checkpoints first differ at step {ours.step}, in {len(names)} of {len(ours.digests)} arrays. {before}")
    print(f"The first array is {names[0]}: {_difference(ours, theirs, names[0])}.")
    return True


def _difference(one: Snapshot, other: Snapshot, name: str) -> str:
    if name not in one.digests.keys() & other.digests.keys():
        return f"only the {'first' if name in one.digests else 'second'} run has it"
    ours, theirs = one.read(name), other.read(name)
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return f"{ours.dtype}{list(ours.shape)} and {theirs.dtype}{list(theirs.shape)}"
    unequal = (ours.ravel().view(np.uint8) != theirs.ravel().view(np.uint8)).reshape(ours.size, -1).any(1)
    first, second = (x.ravel()[unequal].astype(complex) for x in (ours, theirs))
    return f"{unequal.sum():,} of {ours.size:,} values, by up to {np.abs(first - second).max():.3g}"


def _logged(run: str) -> dict[tuple[int, str, int], dict[str, Any]]:
    """A run's lines, keyed by step, kind and the step where their means begin. Only lines of one key compare."""
    lines, last_train = {}, 0
    for record in read_records(Location.of(run)):
        if record["kind"] == "train":
            lines[record["step"], "train", last_train], last_train = record, record["step"]
        elif record["kind"] != "log":  # The user's own may hold anything, such as times.
            lines[record["step"], record["kind"], 0] = record
    return lines


def _compare_logs(run: str, other: str) -> bool:
    """Logs go back further than checkpoints do, and in smaller steps."""
    ours, theirs = _logged(run), _logged(other)
    shared = [line for line in ours if line in theirs]
    for number, line in enumerate(shared):
        for name, value in ours[line].items():
            if name not in _TIMINGS and repr(value) != repr(others := theirs[line].get(name, value)):
                earlier = [step for step, *_ in shared[:number] if step < line[0]]
                before = f" They are the same at step {earlier[-1]}." if earlier else ""
                print(f"The logged metrics first differ at step {line[0]}: {name} is {value} and {others}.{before}")
                return True
    if shared:
        print(f"The logged metrics are the same, up to step {shared[-1][0]}.")
    return False


def main(arguments: list[str]) -> int:
    return tyro.cli(digest, args=arguments, prog="python -m jaxpar digest")
