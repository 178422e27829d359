"""The checkpoints in a run folder, as one process sees them on disk.

A checkpoint is `checkpoints/<step>/`, holding Orbax's `arrays/` and a `checkpoint.json` that lists every file with its
checksum. It is published only after all of it is on disk, so a folder named by a number is complete.
"""

import dataclasses
import json
import logging
import zlib
from typing import Any

from jaxpar._errors import InputError, shorten
from jaxpar._files._writing import jsonable
from jaxpar.checkpoint._location import Location
from jaxpar.checkpoint._policy import Checkpoints, Score, ranked, worth_keeping

FORMAT_VERSION = 1
_MANIFEST = "checkpoint.json"
_log = logging.getLogger("jaxpar")


class _Damaged(Exception):
    pass


class Catalog:
    def __init__(self, run: Location) -> None:
        self.run, self.folder = run, run / "checkpoints"
        self._scores: dict[int, Score | None] = {}
        self._damaged: dict[int, str] = {}

    def at(self, step: int) -> Location:
        return self.folder / str(step)

    def steps(self) -> list[int]:
        return sorted(int(name) for name in self.folder.names() if name.isdecimal())

    def scores(self) -> dict[int, Score | None]:
        """Of every checkpoint that isn't known to be damaged."""
        steps = self.steps()
        for step in set(steps) - self._scores.keys() - self._damaged.keys():
            try:
                score = self._manifest(step)["score"]
                self._scores[step] = score and Score(score["metric"], float(score["value"]), score["higher_is_better"])
            except _Damaged as damage:
                self._note_damage(step, damage)
        return {step: self._scores[step] for step in steps if step not in self._damaged}

    def choose(self, which: str | int | None) -> dict[str, Any]:
        """The verified manifest of "latest", "best", a step, or (None) the best if there is one and else the latest."""
        scores = self.scores()
        latest, best = sorted(scores, reverse=True), ranked(scores)
        if isinstance(which, str) and which.isdecimal():
            which = int(which)
        if which not in (None, "latest", "best") and which not in self.steps():
            raise InputError(f"{self.run} has no checkpoint {which!r}. Use 'latest', 'best' or one of {self.steps()}.")
        if which == "best" and latest and not best:
            raise InputError(
                f"{self.run} has no best checkpoint: none has a score, or every score is NaN. "
                "Use 'latest', or train with val= so that checkpoints are scored."
            )
        named: dict[Any, list[Any]] = {None: best + latest, "latest": latest, "best": best}
        for step in named.get(which, [which]):
            try:
                return self._verified(step)
            except _Damaged as damage:
                self._note_damage(step, damage)
        if not self._damaged:
            raise InputError(f"{self.run} holds no checkpoint. Train first, or name the folder of a trained run.")
        damage_list = shorten((f"step {step}: {why}" for step, why in sorted(self._damaged.items())), separator="; ")
        raise InputError(
            f"{self.run} has no sound checkpoint to load ({damage_list}). Nothing was deleted. "
            "Restore the files from a backup, or use another folder."
        )

    def _note_damage(self, step: int, damage: Exception) -> None:
        if step not in self._damaged:
            _log.warning("The checkpoint %s is damaged (%s). It is passed over, not deleted.", self.at(step), damage)
        self._damaged[step] = str(damage)

    def _manifest(self, step: int) -> dict[str, Any]:
        file = self.at(step) / _MANIFEST
        try:
            stored = json.loads(file.read())
            if stored["format_version"] > FORMAT_VERSION:
                file.read_versioned(FORMAT_VERSION)
            if stored.pop("checksum") != _json_checksum(stored):
                raise _Damaged(f"{_MANIFEST} has changed")
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise _Damaged(f"{_MANIFEST} can't be read: {error}") from None
        return stored

    def _verified(self, step: int) -> dict[str, Any]:
        manifest = self._manifest(step)
        for name, checksum in manifest["files"].items():
            try:
                if (self.at(step) / name).checksum() != checksum:
                    raise _Damaged(f"{name} has changed")
            except OSError as error:
                raise _Damaged(f"{name}: {error.strerror}") from None
        return manifest

    def commit(self, step: int, score: Score | None, content: dict[str, Any]) -> None:
        """Seals the arrays written into the step's draft, and publishes it."""
        draft = self.at(step).draft
        manifest = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "score": score and {**dataclasses.asdict(score), "value": repr(score.value)},
            "files": {name: (draft / name).checksum(flush=True) for name in draft.files()},
            **json.loads(json.dumps(content, default=jsonable)),
        }
        (draft / _MANIFEST).write(json.dumps({**manifest, "checksum": _json_checksum(manifest)}))
        self.at(step).publish()
        self._scores[step] = score

    def prune(self, policy: Checkpoints) -> None:
        scores = self.scores()
        for step in scores.keys() - worth_keeping(scores, policy):
            self.at(step).withdraw()
            del self._scores[step]

    def clear_after(self, step: int) -> None:
        """Makes room to go on from `step`. Later checkpoints, damaged or left by a rewind, are moved, not deleted."""
        self.folder.delete_drafts()
        for later in (other for other in self.steps() if other > step):
            shelf = self.folder / "set-aside"
            target = shelf / f"{later}.{sum(name.startswith(f'{later}.') for name in shelf.names()) + 1}"
            self.at(later).move_to(target)
            _log.warning("Training goes on from step %d, so the checkpoint of step %d is now %s.", step, later, target)
            self._scores.pop(later, None)
            self._damaged.pop(later, None)


def _json_checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
