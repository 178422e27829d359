"""What each kind of device needs so that one program gives the same bits each time, on any machine with that chip.

On a CPU, XLA has two libraries for products and convolutions. YNNPACK's results never depend on the number of threads.
Eigen cuts a sum by that number, which follows the cores and the emulated devices. So each is put in a form that
YNNPACK takes.
"""

import functools
import math
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib

from jaxpar._jaxpr import Equation, as_product
from jaxpar.backend._convolution import CHANNELS_LAST

_FEWEST_CHANNELS = 17  # YNNPACK leaves narrower convolutions to Eigen.


def repeatable_options(kind: str) -> dict[str, Any]:
    """The options that XLA's compiler needs for this kind of device."""
    # The first merges equal operations early, but only for several devices, and later rewrites then differ. The second
    # gives a loop that it takes for small, such as one over lanes, to another of the CPU's code generators.
    options: dict[str, Any] = {"xla_disable_hlo_passes": "spmd-cleanup,small-while-loop-hoisting"}
    if kind == "gpu":  # No atomic sums, and no choice of kernels by a timing.
        options |= {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}
    if kind == "cpu" and jax.__version_info__ < (0, 12):  # There YNNPACK's sums do depend on the threads.
        kept = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
        options["xla_cpu_experimental_ynn_fusion_type"] = kept
    return options


def repeatable_form(kind: str, equation: Equation) -> Callable[..., jax.Array] | None:
    """A function to call in place of this equation on this kind of device, if it needs one."""
    if kind != "cpu" or (fn := as_product(equation, _product, _convolution)) is None:
        return None
    result, is_empty = equation.outvars[0].aval, not all(x.aval.size for x in (*equation.invars, *equation.outvars))
    if is_empty or not jnp.issubdtype(result.dtype, jnp.inexact):
        return None
    return functools.partial(_in_real_parts, fn, result.dtype) if result.dtype.kind == "c" else fn


def source_of_bits(device: Any) -> dict[str, str]:
    """Names the things about this machine that an exact run's bits depend on."""
    return {"chip": _chip_of(device), "jaxlib": jaxlib.__version__}


def _chip_of(device: Any) -> str:
    """A CPU's kind is only "cpu", but its kernels follow its make and its instructions."""
    if device.platform != "cpu":
        return str(device.device_kind)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().partition("\n\n")[0].splitlines() if info.exists() else []
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    numbers = [f"{name} {fields[name]}" for name in ("cpu family", "model", "CPU part") if name in fields]
    return ", ".join([fields.get("model name") or platform.machine(), *numbers])


def _in_real_parts(fn: Callable[..., jax.Array], dtype: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    x, y = x.astype(dtype), y.astype(dtype)
    real = functools.partial(fn, preferred_element_type=x.real.dtype)
    return jax.lax.complex(real(x.real, y.real) - real(x.imag, y.imag), real(x.real, y.imag) + real(x.imag, y.real))


def _product(x: jax.Array, y: jax.Array, *, dimension_numbers: Any, **options: Any) -> jax.Array:
    """Multiplies with the left side's summed axes last. The barrier keeps XLA from undoing the transposition."""
    (summed, of_y), (batch, batch_of_y) = dimension_numbers
    free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
    if (order := [*batch, *free, *summed]) != sorted(order):
        x = x.transpose(order)
        matrix = x.reshape(math.prod(x.shape[: x.ndim - len(summed)]), -1)  # With more axes, XLA copies it twice.
        x = jax.lax.optimization_barrier(matrix).reshape(x.shape)
    numbers = (range(x.ndim - len(summed), x.ndim), of_y), (range(len(batch)), batch_of_y)
    return jax.lax.dot_general(x, y, numbers, options["precision"], options["preferred_element_type"])


def _convolution(x: jax.Array, kernel: jax.Array, *, dimension_numbers: Any, **options: Any) -> jax.Array:
    """Convolves with the channels last, which is also the one layout that is fast inside a branch or a loop."""
    (rows, channels, *places), (outputs, inputs, *taps), of_result = dimension_numbers
    x, kernel = x.transpose(rows, *places, channels), kernel.transpose(*taps, inputs, outputs)
    groups = options["feature_group_count"]
    fits = len(places) == 2 and options["batch_group_count"] == 1 and (groups == 1 or x.shape[-1] >= _FEWEST_CHANNELS)
    y = (_for_ynnpack if fits else _by_patches)(x, kernel, **options)
    order = [of_result[0], *of_result[2:], of_result[1]]
    return y.transpose([order.index(axis) for axis in range(y.ndim)])


def _padded(x: jax.Array, padding: Any, dilation: Any) -> jax.Array:
    spatial = [(*edges, factor - 1) for edges, factor in zip(padding, dilation, strict=True)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *spatial, (0, 0, 0)])


def _for_ynnpack(x: jax.Array, kernel: jax.Array, *, padding: Any, lhs_dilation: Any, **options: Any) -> jax.Array:
    """YNNPACK takes no gaps between inputs, and no kernel or result that is larger than the input."""
    (down, across), (_, width, _, outputs) = options["window_strides"], kernel.shape
    is_narrow = max(x.shape[-1], outputs) < _FEWEST_CHANNELS
    columns = ((x.shape[2] - 1) * lhs_dilation[1] + 1 + sum(padding[1]) - width) // across + 1
    if is_narrow and 2 * outputs >= _FEWEST_CHANNELS and options["rhs_dilation"][1] == 1 and columns % 2 == 0:
        # Two neighbouring results as one of twice the channels. That wastes less than channels of zeros do.
        pair = [jnp.pad(kernel, [(0, 0), edges, (0, 0), (0, 0)]) for edges in ((0, across), (across, 0))]
        options |= {"window_strides": (down, 2 * across), "padding": padding, "lhs_dilation": lhs_dilation}
        return _for_ynnpack(x, jnp.concatenate(pair, -1), **options).reshape(len(x), -1, columns, outputs)
    sizes = zip(x.shape[1:3], kernel.shape[:2], padding, lhs_dilation, strict=True)
    if any(gaps > 1 or taps > size or min(edges) < 0 or sum(edges) >= taps for size, taps, edges, gaps in sizes):
        x, padding = jax.lax.optimization_barrier(_padded(x, padding, lhs_dilation)), ((0, 0), (0, 0))
    if is_narrow:
        kernel = jnp.pad(kernel, [(0, 0)] * 3 + [(0, _FEWEST_CHANNELS - outputs)])
    x, kernel = jax.lax.optimization_barrier((x, kernel))
    y = jax.lax.conv_general_dilated(x, kernel, padding=padding, dimension_numbers=CHANNELS_LAST, **options)
    return jax.lax.optimization_barrier(y)[..., :outputs]


def _by_patches(x: jax.Array, kernel: jax.Array, *, padding: Any, lhs_dilation: Any, **options: Any) -> jax.Array:
    """Computes any convolution as one product with a copy of each patch."""
    x, (*taps, inputs, outputs) = _padded(x, padding, lhs_dilation), kernel.shape
    for axis in reversed(range(len(taps))):
        stride, gap = options["window_strides"][axis], options["rhs_dilation"][axis]
        starts = jnp.arange(0, x.shape[axis + 1] - (taps[axis] - 1) * gap, stride)
        x = jnp.take(x, starts[:, None] + gap * jnp.arange(taps[axis]), axis + 1, mode="clip")
    x = x.transpose(0, *range(1, x.ndim - 1, 2), *range(2, x.ndim - 1, 2), x.ndim - 1)
    of_rows, of_channels = options["batch_group_count"], options["feature_group_count"]
    places, groups = x.shape[1 : 1 + len(taps)], of_rows * of_channels
    patches = x.reshape(of_rows, -1, math.prod(taps), of_channels, inputs).transpose(0, 3, 1, 2, 4)
    patches = patches.reshape(groups, -1, math.prod(taps) * inputs)
    kernel = kernel.reshape(-1, groups, outputs // groups).swapaxes(0, 1)
    kinds = {name: options[name] for name in ("precision", "preferred_element_type")}
    return (
        jnp.matmul(*jax.lax.optimization_barrier((patches, kernel)), **kinds)
        .swapaxes(0, 1)
        .reshape(-1, *places, outputs)
    )
