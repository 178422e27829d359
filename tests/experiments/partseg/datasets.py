"""Small data sets on disk."""

import json

import numpy as np

from experiments.partseg import generate


def write_dataset(root, categories=(("100060", "100060", (0, 1)),), *, kind="txt", splits=(8, 2, 3), points=100):
    """Generated tables, whose top and legs get each category's two labels. Shapes are named `SPLIT_NUMBER`."""
    rng = np.random.default_rng(0)
    (root / "train_test_split").mkdir(parents=True)
    (root / "synsetoffset2category.txt").write_text("".join(f"{name}\t{folder}\n" for name, folder, _ in categories))
    for split, count in zip(("train", "val", "test"), splits, strict=True):
        entries = []
        for _, folder, labels in categories:
            for number in range(count):
                rows = generate.table(rng, points + number)
                rows[:, -1] = np.take(labels, rows[:, -1].astype(int))
                token = f"{split}_{number}"
                if kind == "txt":
                    save(root / folder / f"{token}.txt", rows, ["%.6f"] * 6 + ["%d"])
                else:
                    save(root / folder / "points" / f"{token}.pts", rows[:, :3], "%.6f")
                    save(root / folder / "points_label" / f"{token}.seg", rows[:, -1], "%d")
                entries.append(f"shape_data/{folder}/{token}")
        list_path(root, split).write_text(json.dumps(entries, indent=0))
    return root


def list_path(root, split):
    return root / "train_test_split" / f"shuffled_{split}_file_list.json"


def save(path, rows, formats):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, rows, formats)


def replace_line(path, number, text):
    lines = path.read_text().split("\n")
    lines[number - 1] = text
    path.write_text("\n".join(lines))
