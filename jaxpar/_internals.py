"""Every use of a private name of JAX, jaxlib, Flax or Orbax, which any of their releases may change.

Each function turns such a change into an error that says what to do. Importing this module imports none of them.
"""

import asyncio
import contextlib
import importlib.metadata
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from jaxpar._errors import InputError


@contextlib.contextmanager
def private_names_of(package: str) -> Iterator[None]:
    """Explains a name or a signature that has changed. Put nothing inside but the use of those names."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise InputError(
            f"jaxpar can't work with {package} {importlib.metadata.version(package)}, which has changed inside "
            f"({error}). Install jaxpar again, so that pip chooses a version that it was tested with."
        ) from error


def jax_has_started() -> bool:
    """Whether JAX has made its backends, after which most of its settings have no effect."""
    importlib.import_module("jax")  # A failure to import it is no matter of private names.
    with private_names_of("jax"):
        from jax._src import xla_bridge

        return xla_bridge.backends_are_initialized()


def jax_job() -> tuple[int, int, str]:
    """The rank, the number of processes and the coordinator's address that `jax.distributed.initialize` has found."""
    with private_names_of("jax"):
        from jax._src.distributed import global_state

        return global_state.process_id, global_state.num_processes, str(global_state.coordinator_address)


def bind_cpu_collectives(address: str, starting_threads: Callable[[], AbstractContextManager[None]]) -> None:
    """Has Gloo listen on this address. Its threads are started inside `starting_threads()`.

    Left alone, it listens where the host's name leads: in public on one machine, and often on loopback on several.
    """
    with private_names_of("jax"), starting_threads():
        from jax._src.distributed import global_state
        from jax._src.xla_bridge import make_cpu_client, register_backend_factory
        from jaxlib._jax import make_gloo_tcp_collectives

        collectives = make_gloo_tcp_collectives(global_state.client, hostname=address)

    def cpu_client() -> Any:
        with private_names_of("jax"), starting_threads():
            return make_cpu_client(collectives)

    register_backend_factory("cpu", cpu_client, priority=0, fail_quietly=False)


def overwrite_variable(variable: Any, value: Any) -> None:
    """Sets an NNX variable from inside one of JAX's own transforms, where NNX allows no write."""
    with private_names_of("flax"):
        variable._raw_value  # noqa: B018 (Under another name, the write would be lost with no error.)
        object.__setattr__(variable, "_raw_value", value)


def write_with_orbax(folder: Path, arrays: Mapping[str, Any], *, chunk_bytes: int, file_bytes: int) -> None:
    """Writes NumPy arrays as an Orbax checkpoint, on any host and with no word to the others. Nothing is synced.

    Orbax's own handler writes on process 0 alone, locks its files, and leaves a merge that fails on some paths.
    """
    import jax
    import numpy as np
    import orbax.checkpoint as ocp
    import tensorstore
    from etils import epath

    async def write_all(values: Any, infos: Any, args: Any = None) -> None:
        context = tensorstore.Context({"file_io_locking": {"mode": "none"}, "file_io_sync": False}, infos[0].ts_context)

        async def write_one(value: np.ndarray, info: Any, options: Any) -> None:
            shapes = {"global_shape": value.shape, "local_shape": value.shape}
            with private_names_of("orbax-checkpoint"):
                spec = build_array_write_spec(info, options, **shapes, dtype=value.dtype, use_ocdbt=True).json
            array = await tensorstore.open(spec, create=True, open=True, context=context)
            await array.write(value, can_reference_source_data_indefinitely=True)

        # All must have ended before the loop closes, or each of the others prints a traceback.
        for error in await asyncio.gather(*map(write_one, values, infos, args), return_exceptions=True):
            if error:
                raise error

    with private_names_of("orbax-checkpoint"):
        from orbax.checkpoint._src.serialization.tensorstore_utils import build_array_write_spec

        on_any_host = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
        on_any_host._background_serialize  # noqa: B018 (Under another name, Orbax would go on using its own.)
        on_any_host._background_serialize = write_all
        # The second is never used, but without it Orbax warns at every save.
        types = (np.ndarray, on_any_host), (jax.Array, ocp.type_handlers.ArrayHandler(array_metadata_store=None))
        handler = ocp.PyTreeCheckpointHandler(
            use_zarr3=True,
            multiprocessing_options=ocp.options.MultiprocessingOptions(primary_host=ocp.multihost.process_index()),
            type_handler_registry=ocp.type_handlers.create_type_handler_registry(*types),
        )
        chunks = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=chunk_bytes))
        arguments = ocp.args.PyTreeSave(dict(arrays), save_args=chunks, ocdbt_target_data_file_size=file_bytes)
    logging.getLogger("absl").addFilter(_is_not_raised_too)  # Orbax's import has made that logger.
    handler.save(epath.Path(folder), args=arguments)


def _is_not_raised_too(record: logging.LogRecord) -> bool:
    """Orbax logs the traceback of a failed write, and then raises the error, which says enough."""
    return "_SignalingThread.run() raised an exception" not in str(record.msg)


def high_level_operation(equation: Any) -> Any:
    """The object that defines an equation in JAX's newer style, as `jax.checkpoint` does under JAX_REMAT3, or None."""
    if equation.primitive.name != "call_hi_primitive":
        return None
    with private_names_of("jax"):
        return SimpleNamespace(**equation.params)._prim


def with_high_level_params(equation: Any, params: Mapping[str, Any]) -> Any:
    """Such an equation, with an object of the same class that is made from these parameters."""
    with private_names_of("jax"):
        return equation.replace(params={"_prim": type(high_level_operation(equation))(**params)})
