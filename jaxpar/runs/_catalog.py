"""The checkpoints in a run folder: which exist, how they rank, and which are kept.

A checkpoint is `checkpoints/<step>/` once that holds a manifest, the file that says what it holds and where. While it
is written or deleted, it holds a file that ends in `.partial`. That tells such a draft from a checkpoint that has lost
its manifest, which must be left alone.
"""

import contextlib
import json
import logging
import math
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxpar import cluster
from jaxpar._errors import InputError, check_count, shorten
from jaxpar.cluster import on_first_rank
from jaxpar.runs._config import read_config
from jaxpar.runs._migration import FORMAT_VERSION, present_manifest
from jaxpar.storage import BucketError, Confirm, Location, for_each, parse_versioned

Manifest = dict[str, Any]

MANIFEST, PARTIAL = "checkpoint.json", ".partial"
SHARED = "frozen/"
"""The folder beside the checkpoints for the files that several of them name."""
_LOWER = "loss|err|error|perplexity|r?mse|mae|nll|ppl|wer|cer|fid"
_HIGHER = r"accuracy|acc|m?iou|precision|recall|f\d|auc|auroc|m?ap|dice|kappa|bleu\d?|rouge[12l]?|cider|psnr|ssim"
_PLACE = r"(top|rank) ?\d+"
# Words that say what a metric is taken over, and so can't turn it round.
_NEUTRAL = (
    rf"{_PLACE}|val|train|test|mean|average|total|macro|micro|weighted|instance|class|pixel|word|token|rate|score"
)
_log = logging.getLogger("jaxpar")


def is_higher_better(metric: str, stated: bool | None) -> bool:
    """Whether more of a metric is better. Unless the user has `stated` it, the name must be a well-known one."""
    if stated is not None:
        return stated
    name = re.sub(r"[^a-z\d]+", " ", metric.rpartition("/")[2].lower()).strip()
    for higher, core in ((False, _LOWER), (True, f"{_HIGHER}|{_PLACE}")):
        if re.fullmatch(rf"(({_NEUTRAL}) )*({core})( ({_NEUTRAL}))*", name):
            return higher
    raise InputError(f"Is a higher {metric!r} better? Say so with higher_is_better=True or False.")


@dataclass(frozen=True, kw_only=True)
class Checkpoints:
    """When `fit` saves, besides at its end and on SIGTERM or Ctrl-C, and what it keeps.

    A run remembers `keep_latest`, `keep_best` and `best_by`, for a rerun that leaves them out.

    Attributes:
        every_steps: Save whenever the step count is a multiple of this.
        every_epochs: Save after every so many epochs; None for never.
        every_minutes: Save when this much time has passed since the last save; None for never.
        keep_latest: How many of the newest to keep. A new run keeps two, so that a damaged one has a fallback.
        keep_best: How many of the best to keep as well; one in a new run. A score among them is saved whatever the
            intervals.
        best_by: A validation metric such as "accuracy", or "train/loss". By default the validation loss.
        higher_is_better: Needed unless the name is a well-known one, such as "loss", "mse", "accuracy" or "mAP".
    """

    every_steps: int | None = None
    every_epochs: int | None = 1
    every_minutes: float | None = 10
    keep_latest: int | None = None
    keep_best: int | None = None
    best_by: str | None = None
    higher_is_better: bool | None = None

    def __post_init__(self) -> None:
        check_count("every_steps", self.every_steps, optional=True)
        check_count("every_epochs", self.every_epochs, optional=True)
        check_count("keep_latest", self.keep_latest, optional=True)
        check_count("keep_best", self.keep_best, 0, optional=True)
        is_higher_better(self.best_by or "loss", self.higher_is_better)
        if self.every_minutes is not None and not self.every_minutes > 0:
            raise InputError(f"every_minutes must be positive or None, not {self.every_minutes}.")


def completed(policy: Checkpoints, stored: Mapping[str, Any]) -> Checkpoints:
    """Fills in what `policy` leaves out, from the run's `stored` policy or else with a new run's defaults."""
    known = {"keep_latest": 2, "keep_best": 1, **stored}
    taken = {name: known[name] for name in ("keep_latest", "keep_best") if getattr(policy, name) is None}
    if policy.best_by is None and policy.higher_is_better is None:
        with contextlib.suppress(InputError):  # A stored run may never have been told its metric's direction.
            policy = replace(policy, best_by=known.get("best_by"), higher_is_better=known.get("higher_is_better"))
    return replace(policy, **taken)


@dataclass(frozen=True)
class Score:
    """The number by which a checkpoint is ranked. Only scores of the same `contest` can be compared.

    Attributes:
        edition: How often the run's validation data had changed before.
        averaged: Whether it is the score of the weights' moving average.
    """

    metric: str
    value: float
    higher_is_better: bool
    edition: int = 0
    averaged: bool = False

    @property
    def contest(self) -> tuple[str, int]:
        return self.metric, self.edition


def ranked(scores: Mapping[int, Score | None]) -> list[int]:
    """The steps from best to worst, in the contest of the newest score. NaN is left out, and the earlier wins a tie."""
    scored = {step: score for step, score in scores.items() if score is not None}
    if not scored:
        return []
    newest = scored[max(scored)]
    sign = -1 if newest.higher_is_better else 1
    usable = [step for step, x in scored.items() if x.contest == newest.contest and not math.isnan(x.value)]
    return sorted(usable, key=lambda step: (sign * scored[step].value, step))


def worth_keeping(scores: Mapping[int, Score | None], policy: Checkpoints) -> set[int]:
    """The steps that the policy keeps: the latest ones, and the best of each contest."""
    assert policy.keep_latest is not None
    kept = set(sorted(scores)[-policy.keep_latest :])
    for contest in {score.contest for score in scores.values() if score}:
        rivals = {step: score for step, score in scores.items() if score and score.contest == contest}
        kept.update(ranked(rivals)[: policy.keep_best])
    return kept


class _Damaged(Exception):
    pass


def folder_of(file: str) -> str:
    """The folder of a file that a manifest names. One save wrote it, and it is kept or deleted as a whole."""
    return "/".join(file.split("/")[: 2 if file.startswith(SHARED) else 1])


def score_of(manifest: Manifest) -> Score | None:
    return manifest["score"] and Score(**{**manifest["score"], "value": float(manifest["score"]["value"])})


def _checksum(manifest: Manifest) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


class _Entry(NamedTuple):
    score: Score | None
    provisional: bool
    folders: frozenset[str]

    @classmethod
    def of(cls, manifest: Manifest) -> "_Entry":
        return cls(score_of(manifest), manifest["provisional"], frozenset(map(folder_of, manifest["files"])))


class Catalog:
    """Lists, chooses, commits and deletes a run's checkpoints.

    Attributes:
        confirm: Raises if another job has taken the folder over. It is asked before anything changes.
    """

    def __init__(self, run: Location) -> None:
        self.run, self.folder = run, run / "checkpoints"
        self._shelf = self.folder / "set-aside"
        self._entries: dict[int, _Entry] = {}
        self._damaged: dict[int, str] = {}
        self.confirm: Confirm = lambda: None

    def at(self, step: int) -> Location:
        return self.folder / str(step)

    def file(self, step: int, name: str) -> Location:
        """Where a file or a folder lies that the step's manifest names."""
        return (self.folder if name.startswith(SHARED) else self.at(step)) / name

    def steps(self) -> list[int]:
        return sorted(int(name) for name in self.folder.names() if name.isdecimal() and not self._is_draft(name))

    def _is_draft(self, name: str) -> bool:
        names = (self.folder / name).names()
        return MANIFEST not in names and (not names or any(each.endswith(PARTIAL) for each in names))

    def forget(self) -> None:
        """Drops what was read earlier, since another process may have written."""
        self._entries.clear()
        self._damaged.clear()

    def _sound(self) -> dict[int, _Entry]:
        steps = self.steps()
        for step in set(steps) - self._entries.keys() - self._damaged.keys():
            if manifest := self.manifest(step):
                self._entries[step] = _Entry.of(manifest)
        return {step: self._entries[step] for step in steps if step not in self._damaged}

    def scores(self) -> dict[int, Score | None]:
        """The score of every checkpoint that isn't known to be damaged, by step."""
        return {step: entry.score for step, entry in self._sound().items()}

    def manifest(self, step: int) -> Manifest | None:
        """Returns None, and warns, if the manifest is damaged."""
        try:
            return self._read(self.at(step))
        except _Damaged as damage:
            self._note_damage(step, str(damage))
            return None

    def _read(self, checkpoint: Location) -> Manifest:
        try:
            stored = json.loads(content := (checkpoint / MANIFEST).read())
            if stored["format_version"] > FORMAT_VERSION:
                parse_versioned(content, FORMAT_VERSION, str(checkpoint / MANIFEST))
            if stored.pop("checksum") != _checksum(stored):
                raise _Damaged(f"{MANIFEST} has changed")
        except (InputError, BucketError):
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise _Damaged(f"{MANIFEST} can't be read: {getattr(error, 'strerror', error)}") from None
        return present_manifest(stored, lambda: read_config(self.run))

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
        """Refuses `step` if a damaged checkpoint, whose score can't be read, may be the one that was asked for."""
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

    def commit(self, step: int, score: Score | None, content: Manifest, policy: Checkpoints) -> None:
        """Makes a checkpoint final, in place of any of the same step, and deletes what the policy doesn't keep.

        A provisional checkpoint displaces no other, and is itself deleted by the next.
        """
        stored_score = score and {**vars(score), "value": repr(score.value)}
        manifest = {"format_version": FORMAT_VERSION, "step": step, "score": stored_score, **content}
        sound, new = self._sound(), _Entry.of(manifest)

        def confirm() -> None:
            self.confirm()
            present = {f"{folder}/{name}" for folder in new.folders for name in self.file(step, folder).files()}
            if missing := content["files"].keys() - present:
                raise FileNotFoundError(f"{min(missing)} is gone")

        (self.at(step) / MANIFEST).write(json.dumps({**manifest, "checksum": _checksum(manifest)}), confirm)
        self._damaged.pop(step, None)
        freed = set(sound[step].folders - new.folders if step in sound else ())
        for folder in (folder for folder in freed if not folder.startswith(SHARED)):
            self.file(step, folder).delete()

        self._entries = sound = sound | {step: new}
        kept = {other: entry.score for other, entry in sound.items() if not entry.provisional}
        for other in sound.keys() - {step} - (set(kept) if new.provisional else worth_keeping(kept, policy)):
            freed |= sound[other].folders
            self._prune(other)
        self._delete_unless_named(folder for folder in freed if folder.startswith(SHARED))

    def _prune(self, step: int) -> None:
        names = [] if self.at(step).is_link() else self.at(step).names()
        own = r"\..*|arrays|(arrays|progress)-[0-9a-f]{12}|checkpoint\.json"
        if added := [x for x in names if not re.fullmatch(own, x) and PARTIAL not in x]:
            place = self.set_aside(step)
            _log.warning("jaxpar didn't write %s, so the old checkpoint is kept as %s.", shorten(added), place)
        else:
            self._delete(step)

    def _delete(self, step: int) -> None:
        self.confirm()
        if not self.at(step).is_link():
            (self.at(step) / f"deleting{PARTIAL}").mark()
            (self.at(step) / MANIFEST).delete()
        self._delete_draft(self.at(step))
        self._entries.pop(step, None)

    def _delete_draft(self, draft: Location) -> None:
        if not draft.is_link():
            for_each(lambda name: (draft / name).delete(), (x for x in draft.names() if not x.endswith(PARTIAL)))
        draft.delete()

    def _delete_unless_named(self, shared: Iterable[str]) -> None:
        unnamed = set(shared).difference(*(entry.folders for entry in self._entries.values()))
        # A damaged checkpoint may yet be repaired.
        if not unnamed or self._damaged or (self.folder / SHARED.rstrip("/")).is_link():
            return
        with contextlib.suppress(_Damaged):
            shelved = [_Entry.of(self._read(self._shelf / name)).folders for name in self._shelf.names()]
            for folder in unnamed.difference(*shelved):
                self.confirm()
                (self.folder / folder).delete()

    def delete_drafts(self) -> None:
        """Deletes what unfinished saves have left. No save may be going on."""
        self.confirm()
        for name in self.folder.names():
            if name.endswith(PARTIAL) or (name.isdecimal() and self._is_draft(name)):
                self._delete_draft(self.folder / name)
        self._entries = self._sound()
        self._delete_unless_named(SHARED + name for name in (self.folder / SHARED.rstrip("/")).names())

    def set_aside(self, step: int) -> Location:
        """Moves a checkpoint out of the run's way, and returns where it is now."""
        self.confirm()
        source = self.at(step)
        target = self._shelf / f"{step}.{len(self._shelf.names(f'{step}.')) + 1}"
        if not source.rename(target):
            for_each(lambda name: (target / name).write((source / name).read()), source.files())
            self._delete(step)
        self._entries.pop(step, None)
        self._damaged.pop(step, None)
        return target

    def replace_link(self, step: int) -> None:
        """Puts a copy in the place of a checkpoint that is a link, so that a kill in its next save leaves one."""
        if (link := self.at(step)).is_link():
            copy = self.folder / f"{step}{PARTIAL}"
            assert link.local and copy.local
            copy.delete()
            shutil.copytree(link.local, copy.local)
            self.set_aside(step)
            copy.rename(link)
