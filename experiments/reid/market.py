"""The layout of Market-1501, which DukeMTMC-reID shares: three folders of images named `IDENTITY_cCAMERA...`."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import jaxpar
from experiments.shared.folders import below_top_folders, list_images, subfolders
from experiments.shared.splits import report_splits

FOLDERS = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}
JUNK = -1
UNKNOWN = -2


@dataclass(frozen=True)
class People:
    """The images of one folder, each with its identity and camera."""

    folder: Path
    paths: list[Path]
    identities: np.ndarray
    cameras: np.ndarray

    def name(self, index: int) -> str:
        return self.paths[index].relative_to(self.folder).as_posix()

    def only(self, rows: np.ndarray) -> "People":
        return People(self.folder, [self.paths[row] for row in rows], self.identities[rows], self.cameras[rows])


def read_people(root: Path, split: str, *, labelled: bool = True) -> People:
    """A split without its junk. Unless `labelled`, other names are allowed and have the identity `UNKNOWN`."""
    folder = _folder(root, split)
    paths, labels = [], []
    for path in list_images(folder):
        found = re.match(r"(-1|\d{1,18})_c(\d{1,9})", path.name, re.IGNORECASE)
        if labelled and not found:
            raise jaxpar.InputError(
                f"The name of {path} doesn't start with an identity and a camera, as in 0002_c1s1_000451_03.jpg. "
                "Rename or remove it."
            )
        if not found or int(found[1]) != JUNK:
            paths.append(path)
            labels.append((int(found[1]), int(found[2])) if found else (UNKNOWN, UNKNOWN))
    if not paths:
        raise jaxpar.InputError(f"{folder} holds no images, or only junk (identity -1).")
    return People(folder, paths, *np.array(labels).T)


def _folder(root: Path, split: str) -> Path:
    def named(folder: Path) -> list[Path]:
        return [entry for entry in subfolders(folder) if entry.name.lower() == FOLDERS[split]]

    found = named(below_top_folders(root, named)) if root.is_dir() else []
    if not found:
        raise jaxpar.InputError(
            f"{root} has no folder {FOLDERS[split]}. Give a folder or archive with {', '.join(FOLDERS.values())}."
        )
    present = {entry.name.lower(): entry for entry in subfolders(found[0].parent)}
    report_splits(root, {role: present[name] for role, name in FOLDERS.items() if name in present})
    return found[0]
