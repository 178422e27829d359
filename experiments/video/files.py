"""The clips of each split: from lists, else from class folders."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jaxpar
from experiments.shared import images
from experiments.shared.class_lists import find_class_list, plain_label
from experiments.shared.folders import report_left_out, report_unused, visible_entries
from experiments.shared.lists import (
    choose_base,
    exists,
    find_lists,
    locate,
    nearby_folders,
    read_list,
    relative_names,
    require_present,
)
from experiments.shared.splits import Splits, report_splits, split_folders, splits_named
from experiments.shared.tables import Row
from experiments.video import decode
from experiments.video.frames import PICKLE_SUFFIXES, Clip, is_pickle
from experiments.video.settings import VideoSettings

_COLUMNS = (
    ("video", "videos", "clip", "folder", "dir", "frame_dir", "path", "file", "filename"),
    ("frames", "num_frames", "total_frames", "frame_count", "count"),
    ("label", "labels", "class", "class_id", "category", "action", "tag", "target"),
)
_CLASS_LISTS = ("label_list", "label_list.txt", "classind.txt", "labels.txt", "classes.txt", "category.txt")


@dataclass(frozen=True)
class Entry:
    """A clip, the label in its list if there is one, the class folder that it lies in, and where it was found."""

    clip: Clip
    label: str | None
    folder: str
    origin: Row | Path


class Clips:
    """`names` are the clips' paths within the data."""

    def __init__(self, entries: list[Entry], root: Path) -> None:
        self.entries = entries
        paths = [entry.clip.path for entry in entries]
        self.names = relative_names(paths, root)
        if any(path.suffix.lower() in decode.SUFFIXES for path in paths):
            decode.require_av()  # Now, or the skip limit would take a missing package for damaged files.

    def __len__(self) -> int:
        return len(self.entries)


class Layout:
    def __init__(self, data: Path, settings: VideoSettings) -> None:
        self._data, self._skip_limit, self._encoding = data, settings.skip_unreadable, settings.encoding
        self._root, self._lists = find_lists(data, settings)

    def class_list(self) -> Path | None:
        folders = [self._root, *(file.parent for file in self._lists.values() if file.is_file())]
        return find_class_list(folders, _CLASS_LISTS)

    def readers(self) -> dict[str, Callable[[], Clips]]:
        if self._lists:
            return {split: partial(self._listed, split) for split in self._lists}
        if self._data.is_file():
            return {"train": partial(self._unlisted, self._data.absolute())}
        folders = split_folders(self._root) or {"train": self._root}
        class_list = {"classes": self.class_list()} if self.class_list() else {}
        report_splits(self._data, folders | class_list)
        return {split: partial(self._unlisted, folder) for split, folder in folders.items()}

    def report_unused(self, splits: Splits[Clips]) -> None:
        """Names the files that no list has."""
        if self._lists:
            clips = [entry.clip.path for split in self._lists for entry in splits[split].entries]
            report_unused(self._data, [*self._lists.values(), *filter(None, [self.class_list()]), *clips])

    def _unlisted(self, top: Path) -> Clips:
        entries = []
        others: list[str] = []
        for path in [top] if top.is_file() else _clips_below(top, others):
            parts = path.relative_to(top).parts
            entries.append(Entry(Clip(path), None, parts[0] if len(parts) > 1 else path.absolute().parent.name, path))
        class_list = self.class_list()
        report_left_out(top, [name for name in others if top / name != class_list])
        if not entries:
            raise jaxpar.InputError(f"{top} holds no list, video file, folder of frames or Kinetics pickle.")
        return Clips(entries, self._root)

    def _listed(self, split: str) -> Clips:
        file = self._lists[split]
        bases = self._bases(file, splits_named(file.name) or {split})
        suffixes = decode.SUFFIXES | PICKLE_SUFFIXES
        lines = read_list(file, _COLUMNS, suffixes, self._encoding, partial(_cut_after_path, bases=bases))
        base = choose_base(lines, bases)
        paths = [locate(line.cells[0], base) for line in lines]
        require_present(zip(paths, lines, strict=True), self._skip_limit)
        entries = list(map(_entry, paths, lines))
        unlabelled = [entry.origin for entry in entries if entry.label is None]
        if 0 < len(unlabelled) < len(entries):
            raise jaxpar.InputError(f"There is no label in {unlabelled[0]}, though other lines have one. Add it.")
        if any(entry.clip.length for entry in entries):
            for entry in entries:
                if not entry.clip.length and entry.clip.path.is_dir():  # Its count would pass for a label.
                    raise jaxpar.InputError(f"The frame count or the label is missing in {entry.origin}. Give both.")
        return Clips(entries, self._root)

    def _bases(self, file: Path, splits: set[str]) -> list[Path]:
        """Where a list's paths may start. `val_10.list` belongs to `val_10/`, and never to `train_10/`."""
        beside = file.absolute().parent
        top = beside.parent if self._data.is_file() else self._root
        inner = [*nearby_folders(self._root), *nearby_folders(top)]
        own = [folder for folder in inner if splits_named(folder.name) == splits]
        neutral = [folder for folder in inner if len(splits_named(folder.name)) != 1]
        return list(dict.fromkeys([self._root, beside / file.stem, *own, beside, top, *neutral]))


def _cut_after_path(text: str, bases: list[Path]) -> list[str]:
    """A path with no file ending may hold spaces too, so only the file system can tell where it ends."""
    gaps = [gap.start() for gap in re.finditer(r"\s+", text)]
    quoted = re.match(r"""(["']).+?\1""", text)
    ends = [quoted.end()] if quoted else [*gaps[-2:], len(text), *reversed(gaps[:-2])]
    found = (end for end in ends for base in bases if exists(locate(text[:end], base)))
    end = ends[0] if len(ends) == 1 else next(found, ends[0])
    return [text[:end], text[end:]]


def _entry(path: Path, line: Row) -> Entry:
    """A line is `PATH`, `PATH LABEL` or `PATH FRAMES LABEL`."""
    rest = line.cells[1:]
    if len(rest) == 1 and (counted := re.fullmatch(r"(\d+)\s+(\d+(?:\.0*)?|\D.*)", rest[0])):
        # `3 point shot` may be a label, but after a folder of frames the number is their count.
        rest = list(counted.groups()) if path.is_dir() or counted[2][0].isdigit() else rest
    count, label = ["", "", *rest][-2:]
    count, label = plain_label(count), plain_label(label)
    if len(rest) > 2 or re.fullmatch(r"\d+(\s+\d+)+", label) or (count and not (count.isdecimal() and int(count))):
        raise jaxpar.InputError(
            f"{' '.join(line.cells)!r} in {line} is not PATH, PATH LABEL or PATH FRAMES LABEL, with at least one "
            "frame. Correct it, or add a header that names the columns video and label."
        )
    return Entry(Clip(path, int(count) if count else None), label or None, path.parent.name, line)


def _clips_below(folder: Path, others: list[str], parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Video files and pickles; and folders that hold images but no other clip."""
    real = folder.resolve()
    if real in parents:
        return
    frames, has_clips = [], False
    for entry in visible_entries(folder):
        suffix = entry.suffix.lower()
        if suffix in images.SUFFIXES:
            frames.append(entry.name)
        elif entry.is_dir():
            for clip in _clips_below(entry, others, parents | {real}):
                has_clips = True
                yield clip
        elif suffix in decode.SUFFIXES or (suffix != ".txt" and is_pickle(entry)):
            has_clips = True
            yield entry
        else:
            others.append(entry.name)
    if has_clips:
        others += frames
    elif frames:
        yield folder
