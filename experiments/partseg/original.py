"""The checkpoints of yanx27/Pointnet_Pointnet2_pytorch.

They name neither categories nor parts. A category is one of 16 inputs, by its line in the table, and an output is the
part whose label is its number.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import jaxpar
from experiments.partseg.layers import Mlp
from experiments.partseg.parts import Category
from experiments.partseg.pointnet import PointNet
from experiments.partseg.pointnet2 import PointNet2
from experiments.shared.weights import Weights

log = logging.getLogger("jaxpar.experiments")

Model = PointNet | PointNet2
Tensors = Mapping[str, np.ndarray]
Places = list[int | None]

CATEGORY_INPUTS = 16
_SHAPENET = (
    "Airplane 02691156 4, Bag 02773838 2, Cap 02954340 2, Car 02958343 4, Chair 03001627 4, Earphone 03261776 3, "
    "Guitar 03467517 3, Knife 03624134 2, Lamp 03636649 4, Laptop 03642806 2, Motorbike 03790512 6, Mug 03797390 2, "
    "Pistol 03948459 3, Rocket 04099429 3, Skateboard 04225987 3, Table 04379243 3"
)
# Each model, with a first layer that only it has, and how many of that layer's inputs aren't a point's channels.
_FIRST_LAYERS = {
    "pointnet": ("stn.conv1.weight", 0),
    "pointnet2-ssg": ("sa1.mlp_convs.0.weight", 3),
    "pointnet2-msg": ("sa1.conv_blocks.0.0.weight", 3),
}


def shapenet() -> list[Category]:
    labels = iter(range(50))
    rows = map(str.split, _SHAPENET.split(","))
    return [
        Category(name=name, folder=folder, labels=[next(labels) for _ in range(int(n))]) for name, folder, n in rows
    ]


def settings_in(weights: Weights) -> dict[str, Any]:
    for model, (layer, offsets) in _FIRST_LAYERS.items():
        if layer in weights.tensors and {"fp1.mlp_convs.0.weight", "convs4.weight"} & set(weights.tensors):
            return {"model": model, "normals": weights.tensors[layer].shape[1] - offsets == 6}
    raise jaxpar.InputError(
        f"{weights} is no part-segmentation model of yanx27's, nor a partseg run or export. Its tensors are "
        f"{', '.join(list(weights.tensors)[:3])}, ..."
    )


def outputs(tensors: Tensors) -> int:
    return len(tensors.get("convs4.weight", tensors.get("conv2.weight", ())))


def known_as(categories: Sequence[Category], wanted: Category) -> int | None:
    """The place of the category with that name, else with that folder."""
    names, folders = [other["name"] for other in categories], [other["folder"] for other in categories]
    if wanted["name"] in names:
        return names.index(wanted["name"])
    return folders.index(wanted["folder"]) if wanted["folder"] in folders else None


def places(here: Sequence[Category], trained: Sequence[Category] | None, count: int) -> tuple[Places, Places]:
    """Each category's input and each part's output in a checkpoint with `count` outputs; None where it has none.

    Args:
        trained: The categories that it was trained on, if they are known.
    """
    if trained is None and count == 50 and any(known_as(shapenet(), category) is not None for category in here):
        trained = shapenet()
    if trained is None:
        labels = [label for category in here for label in category["labels"]]
        if len(labels) == count and sorted(labels) != list(range(count)):  # Such as from 1, or anew in each category.
            labels = list(range(count))
        fit = len(set(labels)) == len(labels) and set(labels) <= set(range(count))
        return list(range(len(here))), [label if fit else None for label in labels]
    inputs, parts = [known_as(trained, category) for category in here], Places()
    for category, place in zip(here, inputs, strict=True):
        own, first = (
            (trained[place]["labels"], sum(len(c["labels"]) for c in trained[:place])) if place is not None else ([], 0)
        )
        known = category["labels"] if len(own) == len(category["labels"]) else own  # The same parts, however numbered.
        parts += [first + known.index(label) if label in known else None for label in category["labels"]]
    return inputs, parts


def load(model: Model, tensors: Tensors, inputs: Places, parts: Places, origin: object) -> None:
    """Categories and parts that have no place in the checkpoint keep the model's new weights."""
    layers, tensors = _layers(model), dict(tensors)
    name, start = _category_inputs(model)
    last = "convs4" if isinstance(model, PointNet) else "conv2"
    new = jaxpar.models.to_torch({layer: layers[layer] for layer in (name.removesuffix(".weight"), last)})

    def taken(name: str, axis: int, chosen: Places) -> np.ndarray:
        old = tensors[name].reshape(tensors[name].shape[:2])
        pool = np.concatenate([old, new[name]], axis)
        return pool.take([old.shape[axis] + n if place is None else place for n, place in enumerate(chosen)], axis)

    if {name, f"{last}.weight", f"{last}.bias"} <= set(tensors):  # Otherwise `from_torch` says what is missing.
        width = tensors[name].shape[1]
        stored = width - new[name].shape[1] + model.categories
        within = [None if place is None or place >= stored else start + place for place in inputs]
        tensors[name] = taken(name, 1, [*range(start), *within, *range(start + stored, width)])
        tensors |= {name: taken(name, 0, parts) for name in (f"{last}.weight", f"{last}.bias")}
    jaxpar.models.from_torch(layers, tensors, origin=origin)
    if None in parts:
        log.info("%s lacks %d of the %d parts, which start from new weights.", origin, parts.count(None), len(parts))


def tensors_of(model: Model) -> dict[str, np.ndarray]:
    """With unused category inputs of zero, up to the original's 16."""
    tensors = jaxpar.models.to_torch(_layers(model))
    name, start = _category_inputs(model)
    unused = max(CATEGORY_INPUTS - model.categories, 0)
    tensors[name] = np.insert(tensors[name], [start + model.categories] * unused, 0, axis=1)
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and not re.search(r"\.fc\d", name):  # These are 1 x 1 convolutions there.
            tensors[name] = tensor[..., None, None] if name.startswith("sa") else tensor[..., None]
    return tensors


def _category_inputs(model: Model) -> tuple[str, int]:
    """The tensor that reads the category, and the first of those columns."""
    return ("convs1.weight", 2048) if isinstance(model, PointNet) else ("fp1.mlp_convs.0.weight", 0)


def _layers(model: Model) -> dict[str, Any]:
    layers: dict[str, Any] = {}

    def add(mlp: Mlp, dense: str, norm: str, first: int = 0, first_norm: int | None = None) -> None:
        layers.update({f"{dense}{n}": layer for n, layer in enumerate(mlp.dense, first)})
        layers.update({f"{norm}{n}": layer for n, layer in enumerate(mlp.norms, first_norm or first)})

    if isinstance(model, PointNet):
        for name, net in {"stn": model.input_transform, "fstn": model.feature_transform}.items():
            add(net.per_point, f"{name}.conv", f"{name}.bn", 1)
            add(net.per_shape, f"{name}.fc", f"{name}.bn", 1, 4)
            layers[f"{name}.fc3"] = net.matrix
        for number in range(1, 6):
            add(getattr(model, f"mlp{number}"), "conv", "bn", number)
        add(model.head, "convs", "bns", 1)
        return layers | {"convs4": model.classifier}
    for name in ("sa1", "sa2", "sa3", "fp3", "fp2", "fp1"):
        part = getattr(model, name)
        branches = getattr(part, "branches", [part])
        for number, mlp in enumerate(branches):
            if len(branches) > 1:
                add(mlp, f"{name}.conv_blocks.{number}.", f"{name}.bn_blocks.{number}.")
            else:
                add(mlp, f"{name}.mlp_convs.", f"{name}.mlp_bns.")
    add(model.head, "conv", "bn", 1)
    return layers | {"conv2": model.classifier}
