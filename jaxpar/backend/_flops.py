"""How much arithmetic a step does, read from its program."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jax.extend import core
from jax.interpreters import partial_eval

from jaxpar.backend._hardware import peak_of


class FlopMeter:
    """Counts a run's FLOPs, on hardware whose peak is known."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.done, self._peak = 0.0, (peak_of(devices[0].device_kind) or 0) * len(devices)
        self._per_step: dict[Hashable, float] = {}

    def add(self, form: Hashable, steps: int, program: Callable[[], Any]) -> None:
        """`program` is asked for once for each `form` of batch."""
        if self._peak:
            if form not in self._per_step:
                self._per_step[form] = flops_of(program())
            self.done += steps * self._per_step[form]

    def describe(self, per_second: float) -> str:
        return f"{per_second / 1e12:,.1f} TFLOP/s ({per_second / self._peak:.0%} of the bfloat16 peak)"


def flops_of(program: Any) -> float:
    """In products and convolutions, on all devices together. What the backward pass recomputes counts again."""
    jaxpr = program.jaxpr
    return _total(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def _total(jaxpr: core.Jaxpr) -> float:
    return sum(map(_flops_of, jaxpr.eqns))


def _flops_of(equation: Any) -> float:
    name, params = equation.primitive.name, equation.params
    if inner := [_total(jaxpr) for jaxpr in core.jaxprs_in_params(params)]:
        return max(inner) * params.get("length", 1) * (params["mesh"].size if name == "shard_map" else 1)
    return _product_flops(equation)


def _product_flops(equation: Any) -> float:
    """0 for any other operation."""
    name, params = equation.primitive.name, equation.params
    if name not in ("dot_general", "conv_general_dilated"):
        return 0
    left, right, results = equation.invars[0].aval, equation.invars[1].aval, equation.outvars[0].aval.size
    if name == "dot_general":
        return 2 * results * math.prod(left.shape[axis] for axis in params["dimension_numbers"][0][0])
    # The zeros that a strided convolution's gradient puts between its inputs aren't multiplied.
    outputs = right.shape[params["dimension_numbers"].rhs_spec[0]]
    return 2 * results * right.size / max(outputs, 1) / math.prod(params["lhs_dilation"])
