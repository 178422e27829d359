"""The checkpoints in a run folder, as one process sees them.

A checkpoint is `checkpoints/<step>/` once that holds a manifest. While it is written or deleted, it holds a file that
ends in `.partial`, which tells it from one that has lost its manifest and must be left alone.
"""

import logging
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from jaxpar import cluster
from jaxpar._errors import InputError, shorten
from jaxpar.cluster import on_first_rank
from jaxpar.runs import _manifest
from jaxpar.runs._manifest import SHARED, Damaged, Manifest, folder_of, is_shared
from jaxpar.runs._policy import Checkpoints, Score, ranked, worth_keeping
from jaxpar.storage import BucketError, Location, for_each

PARTIAL = ".partial"
_log = logging.getLogger("jaxpar")


class _Entry(NamedTuple):
    score: Score | None
    provisional: bool
    folders: frozenset[str]

    @classmethod
    def of(cls, manifest: Manifest) -> "_Entry":
        return cls(_manifest.score_of(manifest), manifest["provisional"], frozenset(map(folder_of, manifest["files"])))


class Catalog:
    def __init__(self, run: Location) -> None:
        self.run, self.folder = run, run / "checkpoints"
        self._shelf = self.folder / "set-aside"
        self._entries: dict[int, _Entry] = {}
        self._damaged: dict[int, str] = {}

    def at(self, step: int) -> Location:
        return self.folder / str(step)

    def file(self, step: int, name: str) -> Location:
        """Where a file or a folder lies that the step's manifest names."""
        return (self.folder if is_shared(name) else self.at(step)) / name

    def steps(self) -> list[int]:
        return sorted(int(name) for name in self.folder.names() if name.isdecimal() and not self._is_draft(name))

    def _is_draft(self, name: str) -> bool:
        names = (self.folder / name).names()
        return _manifest.NAME not in names and (not names or any(each.endswith(PARTIAL) for each in names))

    def forget(self) -> None:
        """For when another process may have written."""
        self._entries.clear()
        self._damaged.clear()

    def _sound(self) -> dict[int, _Entry]:
        steps = self.steps()
        for step in set(steps) - self._entries.keys() - self._damaged.keys():
            if manifest := self.manifest(step):
                self._entries[step] = _Entry.of(manifest)
        return {step: self._entries[step] for step in steps if step not in self._damaged}

    def scores(self) -> dict[int, Score | None]:
        """Of every checkpoint that isn't known to be damaged."""
        return {step: entry.score for step, entry in self._sound().items()}

    def manifest(self, step: int) -> Manifest | None:
        """None if it is damaged."""
        try:
            return _read(self.at(step))
        except Damaged as damage:
            self._note_damage(step, str(damage))
            return None

    def choose(
        self, which: str | int | None, *, together: bool = False, but: int | None = None, falls_back: bool = False
    ) -> Manifest:
        """The verified manifest of "latest", "best", a step, or (None) the best if there is one and else the latest.

        Args:
            together: All hosts call this, and each verifies a share of the files.
            but: A step that doesn't count as the latest.
            falls_back: Takes the next in place of a damaged one, which suits a run that will take those steps again.
        """
        first: Callable[[Callable[[], Any]], Any] = on_first_rank if together else lambda work: work()
        rank, hosts = (cluster.rank(), cluster.world_size()) if together else (0, 1)
        for step in first(lambda: self._candidates(which, but)):
            if manifest := first(lambda: self.manifest(step)):  # noqa: B023
                found = self._damage(step, list(manifest["files"].items())[rank::hosts])
                if not (damage := next(filter(None, cluster.gather(found) if together else [found]), None)):
                    if not falls_back:
                        first(lambda: self._refuse_stand_in(which, step))  # noqa: B023
                    return manifest
                self._note_damage(step, damage)
        return first(self._refuse)

    def _candidates(self, which: str | int | None, but: int | None) -> list[int]:
        scores = self.scores()
        latest, best = sorted(scores.keys() - {but}, reverse=True), ranked(scores)
        if isinstance(which, str) and which.isdecimal():
            which = int(which)
        if which not in (None, "latest", "best") and which not in self.steps():
            raise InputError(f"{self.run} has no checkpoint {which!r}. Use 'latest', 'best' or one of {self.steps()}.")
        if which == "best" and scores and not best:
            raise InputError(
                f"{self.run} has no best checkpoint: none has a score, or every score is NaN. "
                "Use 'latest', or train with val= so that checkpoints are scored."
            )
        named: dict[Any, list[Any]] = {None: best + latest, "latest": latest, "best": best}
        return named.get(which, [which])

    def _refuse_stand_in(self, which: str | int | None, step: int) -> None:
        """A damaged manifest hides its score, so it may be the best one's."""
        is_by_score = which in (None, "best") and bool(ranked(self.scores()))
        rivals = [other for other in self._damaged if is_by_score or other > step]
        # A run that is going on may have deleted one while it was read.
        if which in (None, "best", "latest") and rivals and (rivals := sorted(set(rivals) & set(self.steps()))):
            raise InputError(
                f"The checkpoint {self.at(rivals[-1])} is damaged ({self._damaged[rivals[-1]]}), and may be the "
                f"{'best' if is_by_score else 'latest'}. Restore it from a backup, or take the next, step {step}."
            )

    def _refuse(self) -> None:
        if not self._damaged:
            raise InputError(f"{self.run} holds no checkpoint. Train first, or name the folder of a trained run.")
        damage_list = shorten((f"step {step}: {why}" for step, why in sorted(self._damaged.items())), separator="; ")
        raise InputError(
            f"{self.run} has no sound checkpoint to load ({damage_list}). Nothing was deleted. "
            "Restore the files from a backup, or use another folder."
        )

    def _damage(self, step: int, files: list[tuple[str, int]]) -> str | None:
        def check(file: tuple[str, int]) -> str | None:
            try:
                return None if self.file(step, file[0]).checksum() == file[1] else f"{file[0]} has changed"
            except BucketError:
                raise
            except OSError as error:
                return f"{file[0]}: {error.strerror}"

        return next(filter(None, for_each(check, files)), None)

    def _note_damage(self, step: int, damage: str) -> None:
        if step not in self._damaged:
            _log.warning("The checkpoint %s is damaged (%s). It is passed over, not deleted.", self.at(step), damage)
        self._damaged[step] = damage

    def commit(self, step: int, score: Score | None, content: dict[str, Any], policy: Checkpoints) -> None:
        """Makes a checkpoint final, in place of any of the same step, and deletes what isn't needed any more."""
        sound = self._sound()
        (self.at(step) / _manifest.NAME).write(_manifest.encode(step, score, content))
        new = self._entries[step] = _Entry(score, content["provisional"], frozenset(map(folder_of, content["files"])))
        self._damaged.pop(step, None)
        freed = set(sound[step].folders - new.folders if step in sound else ())
        for folder in (folder for folder in freed if not is_shared(folder)):
            self.file(step, folder).delete()

        sound[step] = new
        kept = {other: entry.score for other, entry in sound.items() if not entry.provisional}
        for other in sound.keys() - {step} - (set(kept) if new.provisional else worth_keeping(kept, policy)):
            self._withdraw(other)
            freed |= self._entries.pop(other).folders
        self._delete_unless_named(filter(is_shared, freed))

    def _delete_unless_named(self, shared: Iterable[str]) -> None:
        unnamed = set(shared).difference(*(entry.folders for entry in self._entries.values()))
        # A damaged checkpoint may yet be repaired.
        if not unnamed or self._damaged or (self.folder / SHARED).is_link():
            return
        try:
            unnamed = unnamed.difference(*(_Entry.of(_read(self._shelf / x)).folders for x in self._shelf.names()))
        except Damaged:
            return
        for folder in unnamed:
            (self.folder / folder).delete()

    def _withdraw(self, step: int) -> None:
        if not self.at(step).is_link():
            (self.at(step) / f"deleting{PARTIAL}").mark()
            (self.at(step) / _manifest.NAME).delete()
        self._delete_draft(self.at(step))

    def _delete_draft(self, draft: Location) -> None:
        if not draft.is_link():
            for_each(lambda name: (draft / name).delete(), (x for x in draft.names() if not x.endswith(PARTIAL)))
        draft.delete()

    def delete_drafts(self) -> None:
        """What saves that never ended have left. None may be going on."""
        for name in self.folder.names():
            if name.endswith(PARTIAL) or (name.isdecimal() and self._is_draft(name)):  # The former is format 1's.
                self._delete_draft(self.folder / name)
        self._entries = self._sound()
        self._delete_unless_named(f"{SHARED}/{name}" for name in (self.folder / SHARED).names())

    def set_aside(self, step: int) -> Location:
        """Moves a checkpoint out of the run's way."""
        source = self.at(step)
        target = self._shelf / f"{step}.{len(self._shelf.names(f'{step}.')) + 1}"
        if not source.rename(target):
            for_each(lambda name: (target / name).write((source / name).read()), source.files())
            self._withdraw(step)
        self._entries.pop(step, None)
        self._damaged.pop(step, None)
        return target


def _read(checkpoint: Location) -> Manifest:
    file = checkpoint / _manifest.NAME
    try:
        return _manifest.decode(file.read(), str(file))
    except BucketError:
        raise
    except OSError as error:
        raise Damaged(f"{_manifest.NAME} can't be read: {error.strerror}") from None
