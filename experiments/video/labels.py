"""Each clip's class: by the label in its list, else the one in its pickle, else the name of its folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import jaxpar
from experiments.shared.caches import scan
from experiments.shared.class_lists import plain_label, read_class_list
from experiments.shared.folders import canonical
from experiments.video.files import Clips, Entry
from experiments.video.frames import is_pickle, read_kinetics


def stated_labels(clips: Clips) -> list[str | None]:
    """The label in each clip's list or pickle. It is "" if the pickle can't be read, and None if there is neither."""
    labels = [entry.label for entry in clips.entries]
    paths = {row: entry.clip.path for row, entry in enumerate(clips.entries) if entry.label is None}
    pickles = {row: path for row, path in paths.items() if is_pickle(path)}
    if pickles:
        found = scan("labels", list(pickles.values()), lambda path: read_kinetics(path)[0])
        for row, label in zip(pickles, found, strict=True):
            labels[row] = "" if label is None else str(label)
        for row, path in paths.items():
            if labels[row] is None and not path.is_dir() and not path.suffix:  # Missing, or too damaged to recognise.
                labels[row] = ""
    return labels


def find_classes(
    train: Clips, class_list: Path | None, encoding: str | None = None, outputs: int = 0
) -> dict[str, str]:
    """Each class's name by its label, in the order of the network's outputs, of which there may be a known number."""
    stated = stated_labels(train)
    if class_list:
        used = {label or canonical(entry.folder) for label, entry in zip(stated, train.entries, strict=True)}
        names = read_class_list(class_list, used, encoding, range(outputs))
        return {str(label): name for label, name in names.items()}
    if not any(label != "" for label in stated):
        read_kinetics(train.entries[0].clip.path)  # Says why.
    pairs = {
        (plain_label(entry.folder) if label is None else label, entry.folder)
        for label, entry in zip(stated, train.entries, strict=True)
        if label != ""
    }
    labels = sorted({label for label, _ in pairs}, key=lambda x: (0, int(x), "") if x.isdecimal() else (1, 0, x))
    # Where each number has a folder to itself, as in UCF101, that names the class.
    has_own_folders = len(pairs) == len(labels) == len({folder for _, folder in pairs})
    folders = dict(pairs) if has_own_folders else {}
    return {label: folders.get(label, label) if label.isdecimal() else label for label in labels}


class Examples:
    """`{"clip", "label"}` for each clip, numbered by the run's `classes`; with None for those, only the clips."""

    def __init__(self, clips: Clips, classes: Mapping[str, str] | None) -> None:
        self._entries = clips.entries
        self._numbers = None if classes is None else class_numbers(clips, classes)
        for entry, number in zip(self._entries, self._numbers or (), strict=False):
            if isinstance(number, str) and number:
                raise _unknown_class(entry, number)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> dict[str, Any]:
        clip = self._entries[index].clip
        if self._numbers is None:
            return {"clip": clip}
        if self._numbers[index] == "":
            read_kinetics(clip.path)  # Says why it has no label.
        return {"clip": clip, "label": np.int32(self._numbers[index])}

    def describe(self, index: int) -> str:
        return str(self._entries[index].clip.path)


def class_numbers(clips: Clips, classes: Mapping[str, str]) -> list[int | str]:
    """Each clip's output; or its label, if that is none of `classes`."""
    by_label = {label: number for number, label in enumerate(classes)}
    by_name = {canonical(name): number for number, name in enumerate(classes.values())}
    for_stated, for_folders = by_name | by_label, by_label | by_name
    return [
        for_folders.get(canonical(entry.folder), for_folders.get(plain_label(entry.folder), entry.folder or "/"))
        if label is None
        else for_stated.get(label, label)
        for label, entry in zip(stated_labels(clips), clips.entries, strict=True)
    ]


def _unknown_class(entry: Entry, label: str) -> jaxpar.InputError:
    if entry.label is None and label == entry.folder:
        return jaxpar.InputError(
            f"There is no label for {entry.origin}, and its folder {label!r} is none of the training classes. "
            "Give a label in a list, or put the clip in its class's folder."
        )
    return jaxpar.InputError(
        f"The label {label!r} of {entry.origin} is none of the training classes. Correct it, or train with that "
        "class; a class list beside the training list must name it too."
    )
