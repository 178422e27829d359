"""A model that is given as a function. Traced, its shapes cost nothing, and each device can make its own slices."""

import inspect
import logging
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from flax.errors import TraceContextError

from jaxpar._errors import InputError
from jaxpar._host import release_freed_memory
from jaxpar._jaxpr import programs
from jaxpar._trees import PyTree, fingerprint
from jaxpar.models import check_fits
from jaxpar.parallel import Placement, place
from jaxpar.steps._model import architecture_of, chosen_axes

_log = logging.getLogger("jaxpar")


def is_builder(model: Any) -> bool:
    """Whether this is a function that builds a model. A model can be called too, but it holds arrays."""
    is_module = isinstance(model, nnx.Module | linen.Module | type)
    return callable(model) and not is_module and not any(hasattr(leaf, "shape") for leaf in jax.tree.leaves(model))


def shapes_of(model: Any) -> Any:
    """Returns a model as it is. Of a function, returns its model, with shapes for weights if it can be traced."""
    if not is_builder(model):
        return model
    try:
        return _Blueprint(model).shapes()
    except jax.errors.JAXTypeError:
        return called(model)


def built(
    build: Callable[[], Any], placement: Placement, fsdp_axes: Any, choose: Callable[[Any], Placement] | None = None
) -> tuple[Any, str | None]:
    """Returns the model and, if it was built in slices that no host can compare, a digest of what it came from.

    `choose` gives another placement for a model with these shapes.
    """
    if not (placement.gathers_by_layer or choose):
        return called(build), None
    try:
        blueprint = _Blueprint(build)
    except (jax.errors.JAXTypeError, TraceContextError) as error:
        _log.info(
            "The model is built whole on one device before it is split, since its function can't run under jax.jit "
            "(%s). If it is too large for that, draw its weights with JAX alone.",
            str(error).splitlines()[0],
        )
        return called(build), None
    placement = choose(blueprint.shapes()) if choose else placement
    return blueprint.built(placement, fsdp_axes) if placement.gathers_by_layer else (blueprint.whole(), None)


def called(build: Callable[[], Any]) -> Any:
    try:
        inspect.signature(build).bind()
    except TypeError as error:
        raise InputError(
            f"The model is a function, so it must take no arguments, like lambda: Net(nnx.Rngs(0)). But: {error}."
        ) from None
    with nnx.use_eager_sharding(False):  # Flax would want a mesh for annotated weights, and jaxpar places them itself.
        return build()


def _opened(model: Any) -> tuple[PyTree, Callable[[PyTree], Any]]:
    """A model's arrays, and how to make the model from others like them."""
    if isinstance(model, nnx.Module):
        graph, state = nnx.split(model)
        return state, lambda state: nnx.merge(graph, state)
    if isinstance(model, linen.Module) and model.scope is not None:
        module, variables = model.unbind()
        return variables, module.bind
    return model, lambda tree: tree


class _Blueprint:
    """The traced program of a function that builds a model."""

    def __init__(self, build: Callable[[], Any]) -> None:
        def computed() -> list[jax.Array]:
            arrays, self._close = _opened(called(build))
            leaves, self._structure = jax.tree.flatten(arrays)
            self._given = {at: leaf for at, leaf in enumerate(leaves) if not isinstance(leaf, jax.core.Tracer)}
            return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]

        self._program, self._shapes = jax.make_jaxpr(computed, return_shape=True)()

    def shapes(self) -> Any:
        return self._model(self._shapes)

    def whole(self) -> Any:
        """What the function would have returned. It isn't called again, since it may draw from NumPy's generators."""
        program, read = programs.opened(self._program)
        return self._model(programs.eagerly(program, read))

    def built(self, placement: Placement, fsdp_axes: Any) -> tuple[Any, str]:
        """What the function read from files goes to the devices slice by slice, and is no part of the program."""
        model, (program, read) = self.shapes(), programs.opened(self._program)
        weights = architecture_of(model).weights_of(model)
        slicing = placement.slicing(weights, chosen_axes(model, weights, fsdp_axes))
        names = {id(weight): name for name, weight in weights.items()}

        def placed(constant: Any) -> Any:
            if jnp.issubdtype(constant.dtype, jax.dtypes.prng_key):
                return jax.random.wrap_key_data(
                    placed(jax.random.key_data(constant)), impl=jax.random.key_impl(constant)
                )
            return place(constant, slicing.sharding(constant.shape))

        constants = [placed(constant) for constant in read]
        shardings = [slicing.sharding(shape.shape, names.get(id(shape), "")) for shape in self._shapes]
        shares = (
            math.prod(s.shard_shape(x.shape)) * x.dtype.itemsize for s, x in zip(shardings, self._shapes, strict=True)
        )
        check_fits(sum(shares), placement.own_devices)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            lowered = jax.jit(lambda x: programs.evaluate(program, x), donate_argnums=0, out_shardings=shardings).lower(
                constants
            )
        digest = fingerprint([lowered.as_text(), *map(_bits, read), self._given] if jax.process_count() > 1 else [])
        arrays = jax.block_until_ready(lowered.compile()(constants))
        release_freed_memory()
        return self._model([_on_this_host(array) if array.is_fully_replicated else array for array in arrays]), digest

    def _model(self, computed: Sequence[Any]) -> Any:
        rest = iter(computed)
        leaves = [
            self._given[at] if at in self._given else next(rest) for at in range(len(self._given) + len(computed))
        ]
        return self._close(jax.tree.unflatten(self._structure, leaves))


def _bits(array: Any) -> Any:
    return jax.random.key_data(array) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else array


def _on_this_host(array: jax.Array) -> jax.Array:
    """An ordinary array, such as the function itself would have made."""
    copy = jnp.asarray(np.asarray(_bits(array.addressable_data(0))))
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return jax.random.wrap_key_data(copy, impl=jax.random.key_impl(array)) if is_key else copy
