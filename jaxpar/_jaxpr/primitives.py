"""What jaxpar knows of the primitives that compute. Of one that isn't listed here, it assumes nothing."""

import enum
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp

from jaxpar._jaxpr.programs import Equation, Nest, Program, blocks_of, nest_of, primitive_of, pruned, shape_of, walk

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
"""Each of these only moves or casts its first input."""

_PARTS = {"slice", "dynamic_slice", "split", "concatenate", "stack", "unstack", "pad", "iota", "rev", "tile"}
_SUMS = {"add", "add_any", "sub", "neg", "select_n", "reduce_sum", "reduce_window_sum", "cumsum", "gather", "psum"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_BROADCASTING = {"add", "sub", "mul", "div", "rem", "max", "min", "select_n", *_COMPARISONS}
_ROUNDING = {"add", "sub", "mul", "div", "sqrt", "square", "integer_pow", "convert_element_type"}
_NOT_ROUNDING = {"neg", "abs", "sign", "max", "min", "clamp", "select_n", "copy", "stop_gradient", "is_finite"}
# Not `eq`: the gradient of a maximum finds it by equality, so its input must never be rounded anew.
_CHEAP = {"add", "add_any", "sub", "mul", "neg", "max", "min", "gt", "ge", "lt", "le", "select_n", "iota", "copy"}
_CHEAP |= {"broadcast_in_dim", "reshape", "squeeze", "transpose", "pad", "convert_element_type", "stop_gradient"}


class Across(enum.Enum):
    """What an equation does across the programs that run side by side along a named axis."""

    SUM = "psum"
    MAX = "pmax"
    GATHER = "all_gather"
    SUM_AND_SPLIT = "reduce_scatter"
    INDEX = "axis_index"
    OTHER = "other"  # Another collective, or a block that holds any of these.


def across(equation: Equation, axis: str) -> Across | None:
    """None if neither the equation nor anything inside it names this axis."""
    for path in walk([equation]):
        axes = path[-1].params.get("axes", path[-1].params.get("axis_name"))
        if axis in (axes if isinstance(axes, tuple) else (axes,)):
            return next((each for each in Across if each.value == equation.primitive.name), Across.OTHER)
    return None


def dimension_of(collective: Equation) -> int:
    """The array's axis that `Across.GATHER` joins, or that `Across.SUM_AND_SPLIT` splits."""
    return collective.params.get("all_gather_dimension", collective.params.get("scatter_dimension"))


def is_cheap(equation: Equation) -> bool:
    """Whether it is quick to compute a second time, and safe even if that should round differently."""
    return equation.primitive.name in _CHEAP


def is_fused(equation: Equation) -> bool:
    """Whether XLA usually computes it inside the operations that read it, so that its result takes no memory."""
    name = primitive_of(equation)
    if nest_of(equation) in (Nest.CALL, Nest.CUSTOM):
        return all(map(is_fused, blocks_of(equation)[0].eqns))
    return name in _BY_ENTRY or name in COPIES or name in _PARTS or name.startswith(("random_", "jaxpar"))


def is_view(equation: Equation) -> bool:
    """Whether it only casts its one input, or moves or picks that one's entries."""
    return len(equation.invars) == 1 and (equation.primitive.name in COPIES or equation.primitive.name == "slice")


def is_total(equation: Equation) -> bool:
    """Whether it adds up a whole array."""
    return equation.primitive.name == "reduce_sum" and not shape_of(equation.outvars[0])


def is_linear(equation: Equation, differentiated: int) -> bool:
    """Whether its gradient needs none of its inputs that get one, if there are so many of those."""
    name = primitive_of(equation)
    if nest_of(equation) is Nest.CALL:
        return all(is_linear(each, differentiated) for each in blocks_of(equation)[0].eqns)
    is_scaling = name in ("mul", "div") and differentiated < 2
    return is_scaling or name in _SUMS or name in COPIES or name in _PARTS or name.startswith(("scatter", "jaxpar"))


def multiplies_by_a_matrix(primitive: Any, **params: Any) -> bool:
    """Whether it is a convolution or a layer's product. Those of attention, which have batch axes, are left out."""
    is_plain_product = primitive.name == "dot_general" and not params["dimension_numbers"][1][0]
    return is_plain_product or primitive.name == "conv_general_dilated"


def is_division(equation: Equation) -> bool:
    return equation.primitive.name == "div"


def is_scalar_broadcast(equation: Equation) -> bool:
    return equation.primitive.name == "broadcast_in_dim" and not shape_of(equation.invars[0])


def takes_scalars(equation: Equation) -> bool:
    """Whether it takes a scalar in place of an array that is filled with it."""
    return equation.primitive.name in _BROADCASTING


def rounds(equation: Equation) -> bool:
    """Whether it is one step of arithmetic on each float, whose result a compiler may leave unrounded."""
    return equation.primitive.name in _ROUNDING and jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating)


def works_on_slices(equation: Equation) -> bool:
    """Whether its bits are the same however its arrays are split among devices."""
    name, atoms = equation.primitive.name, [*equation.invars, *equation.outvars]
    if equation.effects or any(jnp.issubdtype(atom.aval.dtype, jnp.complexfloating) for atom in atoms):
        return False
    if name in _ROUNDING or name in _NOT_ROUNDING or name in _COMPARISONS:
        return all(shape_of(atom) in ((), shape_of(atoms[-1])) for atom in atoms)
    return is_scalar_broadcast(equation) or name in ("and", "or", "not", "reduce_and", "reduce_or")


def as_product(equation: Equation, dot: Callable[..., Any], convolution: Callable[..., Any]) -> Any:
    """For a product, `dot` with the keywords of `lax.dot_general` filled in; likewise for a convolution. Else None."""
    fn = {"dot_general": dot, "conv_general_dilated": convolution}.get(equation.primitive.name)
    return fn and functools.partial(fn, **equation.params)


def flops_of(program: Program) -> float:
    """The FLOPs of its products and convolutions on all devices together. Of a cond, the largest branch counts."""

    def flops(equation: Equation) -> float:
        if not (inner := [sum(map(flops, block.eqns)) for block in blocks_of(equation)]):
            # The zeros that a strided convolution's gradient puts between its inputs aren't multiplied.
            return multiplications(equation) / math.prod(equation.params.get("lhs_dilation", ()))
        devices = equation.params["mesh"].size if nest_of(equation) is Nest.SHARD_MAP else 1
        return max(inner) * equation.params.get("length", 1) * devices

    return sum(map(flops, pruned(program).eqns))


def operations_of(program: Program, fast_layout: Any) -> float:
    """Roughly all its arithmetic. It is infinite for a while loop, or a convolution in any but the `fast_layout`."""
    total = 0.0
    for *around, equation in walk(program.eqns):
        is_slow = (
            equation.primitive.name == "conv_general_dilated" and equation.params["dimension_numbers"] != fast_layout
        )
        if is_slow or nest_of(equation) is Nest.WHILE:
            return math.inf
        if not blocks_of(equation):
            own = multiplications(equation) or sum(math.prod(shape_of(result)) for result in equation.outvars)
            total += own * math.prod(each.params.get("length", 1) for each in around)
    return total


def multiplications(equation: Equation) -> float:
    """The FLOPs of a product or a convolution, and 0 for any other equation."""
    name, numbers = equation.primitive.name, equation.params.get("dimension_numbers", ())
    if name not in ("dot_general", "conv_general_dilated"):
        return 0
    left, right, result = map(shape_of, (*equation.invars, *equation.outvars))
    summed = [left[axis] for axis in numbers[0][0]] if name == "dot_general" else [right[x] for x in numbers[1][1:]]
    return 2 * math.prod(result) * math.prod(summed)


def spanned(equation: Equation, operand: int) -> Iterable[int] | None:
    """The axes of this operand on which an entry may meet or replace another. None if the primitive isn't known."""
    name, params, shape = primitive_of(equation), equation.params, shape_of(equation.invars[operand])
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


def indexed_axes(equation: Equation) -> tuple[int, ...]:
    """The axis that each column of a gather's or a scatter's indices points into."""
    numbers = equation.params["dimension_numbers"]
    return tuple(numbers.start_index_map if hasattr(numbers, "offset_dims") else numbers.scatter_dims_to_operand_dims)


def _of_indexing(equation: Equation, operand: int) -> Iterable[int]:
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
