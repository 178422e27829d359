"""For each of JAX's primitives, the axes along which it moves or combines entries. Nothing is assumed of the rest."""

from collections.abc import Iterable
from typing import Any

_BY_ENTRY = frozenset(
    """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e
    bitcast_convert_type cbrt ceil clamp clz complex conj cos cosh cospi device_put digamma div eq eq_to erf erf_inv
    erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow is_finite
    layout_constraint le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi ne neg nextafter not
    one_minus_square or polygamma polynomial population_count pow real reduce_precision regularized_incomplete_beta rem
    round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square sub tan
    tanh tanpi threefry2x32 xor zeta""".split()  # noqa: SIM905
)
_MATRICES = ("cholesky", "eig", "eigh", "geqrf", "householder_product", "lu", "qr", "svd", "triangular_solve")

COPIES = {"broadcast_in_dim", "convert_element_type", "copy", "name", "reshape", "squeeze", "stage", "stop_gradient"}
COPIES |= {"reshard", "sharding_constraint", "transpose"}
"""Each only moves or casts its first input."""


def shape_of(variable: Any) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


def spanned(equation: Any, operand: int) -> Iterable[int] | None:
    """The axes of this operand on which an entry may meet or replace another. None if the primitive isn't known."""
    name, params, shape = equation.primitive.name, equation.params, shape_of(equation.invars[operand])
    axes = range(len(shape))
    if name in _BY_ENTRY or name in COPIES or name.startswith("random_"):
        return ()
    if name in ("concatenate", "slice", "split", "stack", "tile"):  # What they do to the rows shows in the layout.
        return ()
    if name == "dot_general":
        return params["dimension_numbers"][0][operand]
    if name == "conv_general_dilated":
        return _of_convolution(params, operand, shape)
    if name.startswith(("reduce_window", "select_and")):
        windows = zip(params["window_dimensions"], params["window_strides"], params["padding"], strict=True)
        return [axis for axis, (size, stride, padding) in enumerate(windows) if size > 1 or stride > 1 or any(padding)]
    if name.startswith(("reduce_", "argm")):
        return params["axes"]
    if name.startswith("cum") or name == "unstack":
        return [params["axis"]]
    if name.endswith("top_k"):
        return [params.get("axis", params.get("reduction_dimension", -1)) % len(shape)]
    if name in ("reduce", "rev", "sort"):
        return [params["dimension"]] if name == "sort" else params["dimensions"]
    if name == "pad":
        return [axis for axis, padding in enumerate(params["padding_config"]) if any(padding)]
    if name in ("dynamic_slice", "dynamic_update_slice"):
        part = params["slice_sizes"] if name == "dynamic_slice" else shape_of(equation.invars[1])
        return [axis for axis in axes if part[axis] != shape_of(equation.invars[0])[axis]]
    if name.startswith(("gather", "scatter")):
        return _of_indexing(equation, operand)
    if name == "fft":
        return axes[-len(params["fft_lengths"]) :]
    if name == "triangular_solve" and operand:  # Each right-hand side is solved for alone.
        return [axes[-2 if params["left_side"] else -1]]
    if name in _MATRICES or name == "lu_pivots_to_permutation":
        return axes[max(len(shape_of(equation.invars[0])) - (2 if name in _MATRICES else 1), 0) :]
    return axes[1:] if name.startswith("dot_product_attention") else None


def indexed_axes(equation: Any) -> tuple[int, ...]:
    """For a gather or a scatter: the axis that each column of its indices points into."""
    numbers = equation.params["dimension_numbers"]
    return tuple(numbers.start_index_map if hasattr(numbers, "offset_dims") else numbers.scatter_dims_to_operand_dims)


def _of_indexing(equation: Any, operand: int) -> Iterable[int]:
    shape, numbers = shape_of(equation.invars[operand]), equation.params["dimension_numbers"]
    if operand:
        return [len(shape) - 1] if operand == 1 else ()
    plain = [axis for axis in range(len(shape)) if axis not in numbers.operand_batching_dims]
    if equation.primitive.name == "gather":
        sizes = dict(enumerate(equation.params["slice_sizes"]))
    else:
        windows = [shape_of(equation.invars[2])[axis] for axis in numbers.update_window_dims]
        sizes = dict(zip([axis for axis in plain if axis not in numbers.inserted_window_dims], windows, strict=True))
    return [axis for axis in plain if sizes.get(axis, 1) != shape[axis]]


def _of_convolution(params: Any, operand: int, shape: tuple[int, ...]) -> Iterable[int]:
    """Under a `vmap` that gives each row a kernel of its own, the rows are groups of features."""
    _, feature, *spatial = params["dimension_numbers"][operand]
    if params["batch_group_count"] > 1:
        return range(len(shape))
    return [*spatial, feature] if operand or params["feature_group_count"] == 1 else spatial
