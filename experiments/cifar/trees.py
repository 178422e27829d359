"""Class trees: each node is a whole network with one sigmoid output per branch.

A class's score is the product of the outputs of the branches that contain it. Products of sigmoids can all
underflow, so the tree returns their logarithms, whose softmax is the normalised score.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

import jaxpar

Branch = tuple[int, ...]  # Class numbers.
Node = tuple[Branch, ...]

CIFAR10_NODES: tuple[Node, ...] = (
    ((0, 1, 8, 9), (2, 3, 4, 5, 6, 7)),  # Vehicles, animals.
    ((0, 8), (1, 9)),
    ((0,), (8,)),
    ((1,), (9,)),
    ((2, 6), (3, 5), (4, 7)),
    ((2,), (6,)),
    ((3,), (5,)),
    ((4,), (7,)),
)


def tree_nodes(kind: str, classes: int, superclasses: Sequence[int] | None = None) -> tuple[Node, ...]:
    """The nodes of a `--tree`, root first. `superclasses` has one entry per class."""
    if kind == "cifar10":
        if classes != 10:
            raise jaxpar.InputError(f"--tree cifar10 needs 10 classes, and the data has {classes}.")
        return CIFAR10_NODES
    group_of = [label // 10 for label in range(classes)] if kind == "tens" else superclasses
    if group_of is None:
        raise jaxpar.InputError("--tree superclasses needs the coarse labels of CIFAR-100, which this data lacks.")
    root = tuple(tuple(c for c in range(classes) if group_of[c] == group) for group in sorted(set(group_of)))
    if len(root) < 2:
        raise jaxpar.InputError(f"--tree {kind} would put all {classes} classes in one group. Leave --tree out.")
    return (root, *(tuple((label,) for label in group) for group in root if len(group) > 1))


class Tree(nnx.Module):
    """Maps images to log scores, `[batch, classes]`, in at least float32.

    Args:
        network: Makes a node's network, given its number of branches.
    """

    def __init__(self, nodes: Sequence[Node], network: Callable[[int], nnx.Module]) -> None:
        self.networks = nnx.List([network(len(node)) for node in nodes])
        self.branches = tuple(tuple(branch) for node in nodes for branch in node)

    def __call__(self, images: jax.Array) -> jax.Array:
        outputs = jnp.concatenate([network(images) for network in self.networks], axis=-1)
        log_outputs = jax.nn.log_sigmoid(outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32)))
        classes = range(1 + max(map(max, self.branches)))
        contains = jnp.array([[label in branch for label in classes] for branch in self.branches], log_outputs.dtype)
        return jnp.matmul(log_outputs, contains, precision="highest")
