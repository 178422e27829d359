"""Runs a new graph in JAX and the module in PyTorch on the same few rows. A difference is an error."""

import itertools
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import torch

from jaxpar._errors import InputError, shorten
from jaxpar.pytorch._graph import Flat, Graph, name_of
from jaxpar.pytorch._layers import DRAWS
from jaxpar.pytorch._run import Run, arguments_of, results_of
from jaxpar.pytorch._tensors import to_numpy, to_tensor

# The place and the name of each operation's rate of dropout.
_RATES = {"native_dropout": (1, "p"), "scaled_dot_product_attention": (4, "dropout_p")}
_RATES |= dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), (5, "dropout"))
_TOLERANCE, _JITTER, _ROOM_FOR_JITTER = 2e-3, 1e-6, 30
_MOST = 2**20  # Of a larger result, such as a language model's logits, about this many entries are compared.


class _Replayable(torch.fx.Interpreter):
    """Runs a graph in PyTorch with no dropout, and keeps its other random draws for JAX."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.program.graph_module)
        self.draws: dict[str, np.ndarray] = {}

    def run_node(self, node: Any) -> Any:
        if name_of(node) not in _RATES:
            result = super().run_node(node)
            self.draws |= {node.name: to_numpy(result)} if name_of(node) in DRAWS else {}
            return result
        (args, kwargs), (place, name) = self.fetch_args_kwargs_from_env(node), _RATES[str(name_of(node))]
        return node.target(
            *(0.0 if at == place else x for at, x in enumerate(args)),
            **kwargs | dict.fromkeys(kwargs.keys() & {name}, 0.0),
        )


def _is_random(node: Any) -> bool:
    place, name = _RATES.get(str(name_of(node)), (len(node.args), ""))
    return name_of(node) in DRAWS or bool(node.args[place] if place < len(node.args) else node.kwargs.get(name))


def compare(
    graph: Graph,
    flat: Flat,
    shapes: Sequence[tuple[int, ...]],
    types: Sequence[torch.dtype],
    names: Mapping[str, str],
    known: Sequence[Any] | None = None,
) -> None:
    """Unless the inputs are `known`, they are made up: floats from 0 to 1, and integers that are 0 or 1."""
    rng, module = np.random.default_rng(0), flat.module
    own = dict(module.named_parameters()) | dict(module.named_buffers())
    start = {name: buffer.clone() for name, buffer in module.named_buffers()}
    made_up = [rng.random(shape) + (0 if x.is_floating_point else 0.7) for shape, x in zip(shapes, types, strict=True)]
    made_up = [np.floor(x) if not dtype.is_floating_point else x for x, dtype in zip(made_up, types, strict=True)]
    inputs = [to_tensor(np.asarray(x), dtype) for x, dtype in zip(known or made_up, types, strict=True)]
    reference = _Replayable(graph) if any(map(_is_random, graph.program.graph.nodes)) else None

    def in_pytorch(jitter: float) -> dict[str, np.ndarray]:
        torch.manual_seed(0)
        own.update(module.named_buffers())  # A module may have assigned new ones.
        for name, value in start.items():
            own[name].copy_(value)
        given = [x * (1 + jitter) if x.is_floating_point() else x.clone() for x in inputs]
        if reference:
            tensors = {name: own[first] for name, first in names.items()}
            outputs, written = results_of(graph, reference.run(*arguments_of(graph, tensors, given, lambda x: x)))
        else:
            outputs, written = flat(*given), dict(module.named_buffers())
        return _labelled(
            [to_numpy(x) for x in outputs], {names[key]: to_numpy(x) for key, x in written.items() if key in start}
        )

    def in_jax(draws: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        def run(tensors: dict[str, Any], arrays: list[Any]) -> dict[str, Any]:
            outputs, written = Run(draws=draws)(graph, {name: tensors[first] for name, first in names.items()}, arrays)
            return _labelled(
                outputs, {name: tensors[name] for name in start} | {names[key]: x for key, x in written.items()}
            )

        with jax.default_matmul_precision("highest"):
            tensors = {name: to_numpy(start.get(name, tensor)) for name, tensor in own.items()}
            return jax.device_get(jax.jit(run)(tensors, list(map(to_numpy, inputs))))

    with torch.no_grad():
        # What a tiny change of the inputs does to a result tells how much of it rounding can explain.
        shaken, counters, expected = in_pytorch(_JITTER), _numbers_in(module), in_pytorch(0)
    if changed := [name for name, value in _numbers_in(module).items() if counters.get(name, value) != value]:
        raise InputError(
            f"The module's forward changes the Python number {shorten(changed, 3)}, but runs only once, when it is "
            "traced. Keep that in a buffer, or pass ctx.step as an argument."
        )
    with ThreadPoolExecutor(1) as outside_any_trace:
        found = outside_any_trace.submit(in_jax, reference.draws if reference else {}).result()
    values = (node.meta.get("val") for node in graph.program.graph.nodes)  # Weights, or the results of `autocast`.
    is_narrow = any(torch.is_tensor(x) and x.is_floating_point() and x.itemsize < 4 for x in values)
    for label, theirs in expected.items():
        allowed = _TOLERANCE * (30 if is_narrow else 1) * _distance(theirs, 0 * _finite(theirs)) + 1e-5
        allowed += _ROOM_FOR_JITTER * _distance(theirs, shaken[label])
        if found[label].shape != theirs.shape or _distance(found[label], theirs) > allowed:
            raise InputError(
                f"On a few rows, {label} is {np.ravel(found[label])[:3]} in jaxpar, but {theirs.ravel()[:3]} in "
                "PyTorch. The trace misses something that the module does, such as a write through .data, a hook or a "
                "detour through NumPy. If it does nothing of the kind, please report this."
            )


def _labelled(outputs: Sequence[Any], buffers: Mapping[str, Any]) -> dict[str, Any]:
    results = {f"the module's output {number}": x for number, x in enumerate(outputs)}
    results |= {f"the buffer {name}": x for name, x in buffers.items()}
    return {label: x if x.size <= _MOST else _sample(x) for label, x in results.items()}


def _sample(x: Any) -> Any:
    """A step that shared a factor with an axis would skip some of its places altogether, such as whole channels."""
    step = next(step for step in itertools.count(x.size // _MOST) if math.gcd(step, x.size) == 1)
    return x.ravel()[::step].copy()


def _finite(x: np.ndarray) -> np.ndarray:
    x = x.real + 2 * x.imag if np.iscomplexobj(x) else x
    return np.nan_to_num(np.asarray(x, np.float64), nan=0.5, posinf=1e3, neginf=-1e3).clip(-1e9, 1e9)


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.sqrt(np.square(_finite(one) - _finite(other)).sum() / max(one.size, 1)))


def _numbers_in(module: torch.nn.Module) -> dict[str, float]:
    found = (
        (f"{path}.{name}".lstrip("."), x) for path, part in module.named_modules() for name, x in vars(part).items()
    )
    return {name: value for name, value in found if type(value) in (int, float) and value == value}
