"""A model taken apart into named arrays, and put together again. The user's own object is never touched."""

import abc
import contextlib
import math
import numbers
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from jaxpar._errors import InputError, users_line
from jaxpar._jaxpr import in_compute_type
from jaxpar._trees import PyTree, matching, name_of, named_leaves
from jaxpar.nn import Mode, adopt, adopt_equinox, bind_for_step, is_module, is_state, pin_eval, without_state

Weights = dict[str, Any]

# Linen's FP8 layers keep their scales in this collection, and hand back new values in place of their gradients.
FP8_SCALES = "_overwrite_with_gradient/"
_BIND = "Pass module.bind(variables) as the model, with the variables from module.init(key, example)."


class Learners:
    """The parameters that one optimizer updates."""

    def __init__(self, tree: PyTree) -> None:
        self.names, self._structure = list(named_leaves(tree)), jax.tree.structure(tree)

    def among(self, weights: Weights) -> Weights:
        return {name: weights[name] for name in self.names}

    def as_tree(self, weights: Weights) -> PyTree:
        """Arranges them in the model's own nesting, which optax masks and labels are written against."""
        return jax.tree.unflatten(self._structure, [weights[name] for name in self.names])

    def as_weights(self, tree: PyTree) -> Weights:
        return dict(zip(self.names, jax.tree.leaves(tree), strict=True))


class Architecture(abc.ABC):
    """Everything about a model except the values of its weights.

    Attributes:
        learners: For each of the `trainable` filters, the parameters that it picks.
        frozen: The names of the parameters that none picks.
        stats: Everything that the forward pass may change, such as batch statistics.
    """

    learners: list[Learners]
    frozen: list[str]
    stats: list[str]

    @property
    def params(self) -> list[str]:
        """The names of the weights that learn."""
        return list(dict.fromkeys(name for learners in self.learners for name in learners.names))

    @abc.abstractmethod
    def weights_of(self, model: Any) -> Weights: ...

    @abc.abstractmethod
    def ordinary(self, weights: Weights) -> Any:
        """A model like the user's own, with these weights."""

    @abc.abstractmethod
    def for_step(self, weights: Weights, mode: Mode, key: jax.Array) -> Any:
        """In traced code, the model that the user's function is given."""

    def weights_left(self, model: Any, result: Any) -> tuple[Any, Weights]:
        """Separates a loss's result from any state that it returned, and gives the weights as it left them."""
        return result, self.weights_of(model)

    def weights_after(self, model: Any, returned: Any) -> Weights:
        """The weights as `after_step` left them, given what it `returned`."""
        if returned is None:
            raise InputError("after_step returned nothing. Return the changed model; only NNX changes in place.")
        return self.weights_of(returned)


def architecture_of(model: Any, filters: Sequence[Any] = (None,)) -> Architecture:
    """Takes any kind of model apart. `filters` has each phase's `trainable`."""
    if isinstance(model, nnx.Module):
        return _NnxModule(model, filters)
    if isinstance(model, linen.Module):
        return _LinenModule(model, filters)
    if isinstance(model, Mapping) and "batch_stats" in model:
        raise InputError(f"These Linen variables hold batch_stats, which a plain pytree can't update. {_BIND}")
    parts = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Module | nnx.BatchStat))
    if any(isinstance(part, nnx.Module | nnx.BatchStat) for part in parts):
        raise InputError(
            "NNX modules and batch statistics can't be part of a plain pytree. Pass one module, such as "
            "nnx.Dict(encoder=..., head=...) or nnx.List([...])."
        )
    if any(isinstance(part, linen.Module) for part in parts):
        raise InputError(f"A Linen module can't be part of a plain pytree. {_BIND}")
    if not any(_is_weight(leaf) for leaf in jax.tree.leaves(model)):
        raise InputError(
            "The model must be an nnx.Module, a bound Linen module or a pytree of arrays (such as an Equinox module), "
            f"or a function that makes one, like lambda: Net(nnx.Rngs(0)), not a {type(model).__name__}."
        )
    is_equinox = any(map(is_module, jax.tree.leaves(model, is_leaf=is_module)))
    return (_EquinoxTree if is_equinox else _PlainTree)(model, filters)


def _is_weight(leaf: object) -> bool:
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return isinstance(leaf, np.ndarray | np.number) or (isinstance(leaf, numbers.Real) and not isinstance(leaf, int))


def _can_learn(leaf: Any) -> bool:
    return _is_weight(leaf) and jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def _selected(trainable: Any, holders: Mapping[str, Any]) -> set[str]:
    """The names that `trainable` picks: globs over names, or any NNX filter."""
    if trainable is None:
        return set(holders)
    globs = [trainable] if isinstance(trainable, str) else trainable
    if isinstance(globs, Sequence) and all(isinstance(glob, str) for glob in globs):
        return {name for glob in globs for name in matching(glob, holders)}
    wanted = nnx.filterlib.to_predicate(trainable)
    paths = {name: tuple(int(part) if part.isdigit() else part for part in name.split("/")) for name in holders}
    return {name for name, holder in holders.items() if wanted(paths[name], holder)}


class _PlainTree(Architecture):
    """A pytree of arrays. The leaves named in `fixed` are constants, and those in `stats` are statistics."""

    def __init__(self, model: PyTree, filters: Sequence[Any], fixed: Sequence[str] = (), stats: Sequence[str] = ()):
        leaves = named_leaves(model)
        self._names, self._structure, self.stats = list(leaves), jax.tree.structure(model), list(stats)
        self._constants = {name: leaf for name, leaf in leaves.items() if not _is_weight(leaf) or name in fixed}
        taken = {*self._constants, *stats}
        candidates = {name: leaf for name, leaf in leaves.items() if _can_learn(leaf) and name not in taken}
        self.learners = [
            Learners(jax.tree.unflatten(self._structure, [0 if name in learning else None for name in leaves]))
            for learning in (_selected(trainable, candidates) for trainable in filters)
        ]
        taken.update(self.params)
        self.frozen = [name for name in leaves if name not in taken]

    def weights_of(self, model: PyTree) -> Weights:
        return {name: leaf for name, leaf in named_leaves(model).items() if name not in self._constants}

    def ordinary(self, weights: Weights) -> PyTree:
        leaves = self._constants | weights
        return jax.tree.unflatten(self._structure, [leaves[name] for name in self._names])

    def for_step(self, weights: Weights, mode: Mode, key: jax.Array) -> PyTree:
        # With no layers to tell, the parameters themselves carry the compute type.
        if (dtype := mode.dtype) is not None:
            floats = {name for name, w in weights.items() if jnp.issubdtype(w.dtype, jnp.floating)} - {*self.stats}
            frozen = set(self.frozen)
            weights = {
                name: in_compute_type(w, dtype, frozen=name in frozen) if name in floats else w
                for name, w in weights.items()
            }
        return self.ordinary(weights)


class _EquinoxTree(_PlainTree):
    """A pytree with Equinox modules, and perhaps their `State`. As in Equinox, a module's Python floats don't learn."""

    def __init__(self, model: PyTree, filters: Sequence[Any]) -> None:
        def names_within(is_holder: Any, is_wanted: Any) -> list[str]:
            marks = jax.tree.map(
                lambda node: jax.tree.map(is_wanted, node) if is_holder(node) else False, model, is_leaf=is_holder
            )
            return [name for name, mark in named_leaves(marks).items() if mark]

        if sum(map(is_state, jax.tree.leaves(model, is_leaf=is_state))) > 1:
            raise InputError("The model holds several Equinox States. Make one for all of it, by make_with_state.")
        floats, stats = names_within(is_module, lambda leaf: type(leaf) is float), names_within(is_state, _is_weight)
        super().__init__(model, filters, floats, stats)

    def for_step(self, weights: Weights, mode: Mode, key: jax.Array) -> PyTree:
        return adopt_equinox(super().for_step(weights, mode, key), training=mode.training)

    def weights_left(self, model: PyTree, result: Any) -> tuple[Any, Weights]:
        """A `State` can be used only once, so the new one must be returned."""
        result, state = without_state(result)
        weights = self.weights_of(jax.tree.map(lambda x: state if is_state(x) else x, model, is_leaf=is_state))
        return result, weights


class _LinenModule(Architecture):
    """Parameters are named from within "params", so that globs read as for NNX. Other collections keep their prefix."""

    def __init__(self, model: linen.Module, filters: Sequence[Any]) -> None:
        if model.scope is None:
            raise InputError(f"The Linen module {type(model).__name__} has no variables. {_BIND}")
        self._module, variables = model.unbind()
        params, rest = _collections(variables)
        self._params, self._rest = _PlainTree(params, filters), _PlainTree(rest, ())
        self.learners, self.frozen, self.stats = self._params.learners, self._params.frozen, self._rest.frozen

    def weights_of(self, model: Any) -> Weights:
        params, rest = _collections(model if isinstance(model, Mapping) else model.variables)
        return self._params.weights_of(params) | self._rest.weights_of(rest)

    def ordinary(self, weights: Weights) -> linen.Module:
        return self._module.bind(self._variables(weights))

    def for_step(self, weights: Weights, mode: Mode, key: jax.Array) -> linen.Module:
        # A stream of any other name falls back on "params".
        streams = dict(zip(("params", "dropout"), jax.random.split(key), strict=True))
        return bind_for_step(self._module, without_constraints(self._variables(weights)), streams, mode)

    def _variables(self, weights: Weights) -> dict[str, Any]:
        return {"params": self._params.ordinary(weights), **self._rest.ordinary(weights)}


def _collections(variables: Mapping[str, Any]) -> tuple[PyTree, dict[str, Any]]:
    return variables.get("params", {}), {name: tree for name, tree in variables.items() if name != "params"}


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def _own_copy(leaf: Any) -> Any:
    """A model from `nnx.eval_shape` has only the shapes of its random streams."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jnp.zeros(leaf.shape, leaf.dtype)
    return jnp.copy(leaf) if isinstance(leaf, jax.Array) else leaf


def _bare(state: nnx.State) -> nnx.State:
    return jax.tree.map(lambda node: node.get_raw_value() if _is_variable(node) else node, state, is_leaf=_is_variable)


class _NnxModule(Architecture):
    def __init__(self, model: nnx.Module, filters: Sequence[Any]) -> None:
        self._graph, state = nnx.split(model)
        self._structure = jax.tree.structure(state)
        leaves = named_leaves(_bare(state))
        nodes = jax.tree.leaves(state, is_leaf=_is_variable)
        holders = dict(zip(leaves, (node for node in nodes for _ in jax.tree.leaves(node)), strict=True))
        self._names = list(leaves)

        # Random streams are no part of the state: each step seeds them anew from the seed and its number.
        self._streams = [name for name in leaves if isinstance(holders[name], nnx.RngKey)]
        self._constants = {
            name: _own_copy(leaf)
            for name, leaf in leaves.items()
            if isinstance(holders[name], nnx.RngState) or not (_is_weight(leaf) or isinstance(leaf, int))
        }
        self._stream_counts = [name for name in leaves if isinstance(holders[name], nnx.RngCount)]

        params = {name: holder for name, holder in holders.items() if isinstance(holder, nnx.Param)}
        learn = {name for name, holder in params.items() if holder.get_metadata().get("requires_grad", True)}
        candidates = {name: holder for name, holder in params.items() if name in learn and _can_learn(leaves[name])}
        # A norm in eval mode stays there unless a filter picks its parameters, or those that it would have.
        norms = {
            path: {"/".join(map(str, (*path, name))) for name in ("scale", "bias")}
            for path, part in nnx.iter_modules(model)
            if isinstance(part, nnx.BatchNorm) and part.use_running_average
        }
        absent = {name: nnx.Param(0.0) for names in norms.values() if names.isdisjoint(params) for name in names}
        picked = [_selected(trainable, candidates | absent) for trainable in filters]
        self._fixed_norms = {path for path, names in norms.items() if all(map(names.isdisjoint, picked))}
        self.learners = []
        for names in picked:
            learning = {id(holders[name]) for name in names if name in candidates}
            kept = nnx.from_flat_state([item for item in nnx.to_flat_state(state) if id(item[1]) in learning])
            self.learners.append(Learners(_bare(kept)))
        taken = {*self.params, *self._constants}
        self.frozen = [name for name in params if name not in taken]
        self.stats = [name for name in leaves if name not in params and name not in self._constants]

    def weights_of(self, model: nnx.Module) -> Weights:
        leaves = named_leaves(_bare(nnx.state(model)))
        return {name: leaves[name] for name in self._names if name in leaves and name not in self._constants}

    def weights_after(self, model: nnx.Module, returned: Any) -> Weights:
        return self.weights_of(returned if type(returned) is type(model) else model)

    def ordinary(self, weights: Weights) -> nnx.Module:
        model = self._merge(self._constants | weights)
        model.eval()
        return model

    def for_step(self, weights: Weights, mode: Mode, key: jax.Array) -> nnx.Module:
        leaves = self._constants | weights
        for number, name in enumerate(self._streams):
            shape = leaves[name].shape
            leaves[name] = jax.random.split(jax.random.fold_in(key, number), math.prod(shape)).reshape(shape)
        for name in self._stream_counts:
            leaves[name] = jnp.zeros_like(leaves[name])
        model = self._merge(leaves)
        for path, part in list(nnx.iter_modules(model)):
            if path in self._fixed_norms:
                pin_eval(part)
        adopt(model, mode)
        return model

    def _merge(self, leaves: Weights) -> nnx.Module:
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, [leaves[name] for name in self._names]))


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
    """By a weight's name, the axes that may be split. A later glob overrules an earlier one, and all annotations.

    A Flax annotation gives each axis of a weight the name of a mesh axis, or None. jaxpar splits weights over one axis
    of its own mesh, so it takes the one that is named "fsdp", or else any that has a name.
    """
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
