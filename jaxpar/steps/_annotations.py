"""Reads where the user wants each weight split: from the option `fsdp_axes`, and from Flax's own annotations.

An annotation gives each axis of a weight the name of a mesh axis, or None. jaxpar splits weights over one axis of its
own mesh, so it takes the one that is named "fsdp", or else any that has a name.
"""

import contextlib
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import linen, nnx

from jaxpar._errors import InputError, users_line
from jaxpar._trees import PyTree, matching, name_of


class _Unconstrained(linen.Partitioned):
    def unbox(self, apply_constraint: bool = True) -> Any:
        return self.value


def without_constraints(variables: PyTree) -> PyTree:
    """Linen would constrain each annotated weight to the user's mesh when it reads it, and a step has another."""
    return jax.tree.map(lambda x: _Unconstrained(x.value, x.names) if _is_box(x) else x, variables, is_leaf=_is_box)


@contextlib.contextmanager
def refusing_constraints() -> Iterator[None]:
    """Explains JAX's error when the user's function constrains an array to a mesh of its own."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if not re.search("non-empty mesh|not found in mesh|not under a mesh context", str(error)):
            raise
        frames = [(x.filename, x.lineno) for x in reversed(traceback.extract_tb(error.__traceback__))]
        raise InputError(
            f"{users_line(frames)} names an axis of a mesh, but a step runs on jaxpar's own. Remove that constraint: "
            "jaxpar splits activations by row, and follows the annotations of weights."
        ) from error


def _is_box(node: object) -> bool:
    return isinstance(node, linen.Partitioned)


def chosen_axes(model: Any, weights: Mapping[str, Any], globs: Any) -> dict[str, Sequence[int]]:
    """By a weight's name, the axes that may be split. A later glob overrules an earlier one, and all annotations."""
    if globs is not None and not isinstance(globs, Mapping):
        raise InputError(f'fsdp_axes must be a dict such as {{"embed": 0, "head": None}}, not {globs!r}.')
    chosen: dict[str, Sequence[int]] = {}
    for name, spec in _annotations(model).items():
        if name in weights:
            # A stack of layers from `nnx.vmap` has leading axes that the annotation of one layer doesn't know.
            first = max(np.ndim(weights[name]) - len(spec), 0) if spec else 0
            names = {
                axis: np.ravel(x) for axis, x in zip(range(first, np.ndim(weights[name])), spec, strict=False) if x
            }
            chosen[name] = [axis for axis in names if "fsdp" in names[axis]] or list(names)
    for glob, axis in (globs or {}).items():
        for name in matching(glob, weights):
            axes = range(-np.ndim(weights[name]), np.ndim(weights[name]))
            if axis is not None and (not isinstance(axis, int) or axis not in axes):
                raise InputError(
                    f"fsdp_axes gives {glob!r} the axis {axis!r}, but {name} has the shape {np.shape(weights[name])}. "
                    "Give the number of an axis that it has, or a narrower glob."
                )
            chosen[name] = [] if axis is None else [axis % axes.stop]
    return chosen


def _annotations(model: Any) -> dict[str, Sequence[Any]]:
    if isinstance(model, nnx.Module):
        variables = nnx.to_flat_state(nnx.state(model, nnx.Param))
        found = {"/".join(map(str, path)): variable.get_metadata() for path, variable in variables}
        return {
            name: _resolved(x["out_sharding"], x.get("sharding_rules"))
            for name, x in found.items()
            if x.get("out_sharding") is not None
        }
    tree = model.variables.get("params", {}) if isinstance(model, linen.Module) else model
    boxes = jax.tree.leaves_with_path(tree, is_leaf=_is_box)
    return {
        f"{name_of(path)}/value": _resolved(box.names, getattr(box, "rules", None))
        for path, box in boxes
        if _is_box(box)
    }


def _resolved(annotation: Any, rules: Any) -> Sequence[Any]:
    """Replaces logical names by those of mesh axes, where Flax's rules give any. A name's first rule counts."""
    aliases = dict(reversed([*(rules or ()), *linen.get_logical_axis_rules()]))
    return [aliases.get(name, name) for name in getattr(annotation, "spec", annotation)]
