"""Small edits to a traced step. They reach every kind of model alike, and change none of its results."""

import functools
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.sharding import NamedSharding

from jaxpar._jaxpr._nesting import DIFFERENTIATED, Equation, Nest, Program, bare, blocks_of, nest_of, with_blocks
from jaxpar._jaxpr._programs import checkpointed, equation_of, rewrite, scope_of, variables, with_equations

_RECOMPUTED = "jaxpar_remat"


def recomputing(name: str) -> AbstractContextManager[Any]:
    """Marks what is traced inside for `recompute_marked`. Neighbouring equations of one name make one stretch."""
    return jax.named_scope(f"{_RECOMPUTED}:{name}")


def recompute_marked(program: Program, *, in_scan: bool = False) -> Program:
    """Puts each marked stretch of equations under `jax.checkpoint`. Of marks within marks, the outermost counts."""

    def entered(equation: Equation) -> Equation:
        if (nest := nest_of(equation)) not in DIFFERENTIATED:
            return equation
        return with_blocks(equation, [recompute_marked(x, in_scan=nest is Nest.SCAN) for x in blocks_of(equation)])

    last_use = {variable: at for at, equation in enumerate(program.eqns) for variable in variables(equation.invars)}
    last_use |= dict.fromkeys(variables(bare(program).outvars), len(program.eqns))
    edited: list[Equation] = []
    end = 0
    for mark, group in itertools.groupby(program.eqns, lambda equation: scope_of(equation, _RECOMPUTED)):
        stretch = list(group)
        end += len(stretch)
        if mark is None:
            edited += map(entered, stretch)
        else:
            outputs = [variable for each in stretch for variable in each.outvars if last_use.get(variable, -1) >= end]
            edited.append(checkpointed(program, stretch, outputs, prevent_cse=not in_scan))
    return with_equations(program, edited)


def with_int32_scatters(program: Program) -> Program:
    """Before jax 0.12, XLA aborts on a scatter with other indices, such as a sort's gradient, if rows don't divide."""

    def rule(equation: Equation) -> list[Equation]:
        if not equation.primitive.name.startswith("scatter") or equation.invars[1].aval.dtype == "int32":
            return [equation]
        operand, indices, updates = equation.invars
        cast = equation_of(lambda x: jax.lax.convert_element_type(x, "int32"), [indices], equation)
        return [cast, equation.replace(invars=[operand, *cast.outvars, updates])]

    return rewrite(program, rule, into=set(Nest))


def with_masks(fn: Callable[[jax.Array], jax.Array], program: Program) -> Program:
    """Passes each result of `jax.random.bernoulli` through `fn`."""

    def rule(equation: Equation) -> list[Equation]:
        if equation.params.get("name") != "_bernoulli":
            return [equation]
        drawn = core.Var(equation.outvars[0].aval)
        return [equation.replace(outvars=[drawn]), equation_of(jax.jit(fn), [drawn], equation, equation.outvars)]

    return rewrite(program, rule)


def kernel_gradients_first(split: NamedSharding | None, program: Program) -> Program:
    """Has each convolution's kernel gradient computed before its input gradient.

    Left to itself, a GPU's compiler puts all kernel gradients off to the end of the step, and every layer's input and
    output gradient stay in memory until then. `split` says how rows are split; it is None in one device's own program.
    """

    def rule(equation: Equation) -> list[Equation]:
        if equation.primitive.name != "conv_general_dilated" or not _is_usual(equation, split):
            return [equation]
        convolve = functools.partial(equation.primitive.bind, **equation.params)
        ordered = _in_order(convolve, equation.invars[0].aval, equation.invars[1].aval, split)
        return [equation_of(ordered, equation.invars, equation, equation.outvars)]

    return rewrite(program, rule)


def _is_usual(convolution: Equation, split: NamedSharding | None) -> bool:
    x, numbers = convolution.invars[0].aval, convolution.params["dimension_numbers"]
    has_rows_first = numbers.lhs_spec[0] == numbers.out_spec[0] == 0 and convolution.params["batch_group_count"] == 1
    divides = split is None or x.shape[0] % split.mesh.size == 0
    return has_rows_first and divides and jnp.issubdtype(x.dtype, jnp.floating)


def _in_order(convolve: Callable[..., Any], x_like: Any, kernel_like: Any, split: NamedSharding | None) -> Any:
    def forward(x: Any, kernel: Any) -> tuple[jax.Array, Any]:
        # Each is kept for the other's gradient, if that is wanted.
        kept = x.value if kernel.perturbed else None, kernel.value if x.perturbed else None
        return convolve(x.value, kernel.value), kept

    def own_share(x: jax.Array, of_output: jax.Array) -> jax.Array:
        like = jnp.zeros(kernel_like.shape, kernel_like.dtype)
        return jax.linear_transpose(lambda kernel: convolve(x, kernel), like)(of_output)[0][None]

    on_each_device = own_share
    if split is not None:
        on_each_device = jax.shard_map(
            own_share, mesh=split.mesh, in_specs=split.spec, out_specs=split.spec, check_vma=False
        )

    def backward(kept: Any, of_output: Any) -> tuple[Any, Any]:
        (x, kernel), of_x, shares = kept, None, None
        if isinstance(of_output, SymbolicZero):
            return None, None
        if x is not None:  # Device by device, so that the input gradient doesn't wait for their sum.
            shares = on_each_device(x, of_output)
        if kernel is not None:
            # Only small arrays pass the barrier, so it keeps nothing from being fused into the convolutions.
            kernel, shares = jax.lax.optimization_barrier((kernel, shares))
            like = jax.ShapeDtypeStruct(x_like.shape, x_like.dtype)
            (of_x,) = jax.linear_transpose(lambda x: convolve(x, kernel), like)(of_output)
        return of_x, None if shares is None else jax.lax.reduce_sum(shares, (0,))

    ordered = jax.custom_vjp(lambda x, kernel: convolve(x, kernel))
    ordered.defvjp(forward, backward, symbolic_zeros=True)
    return ordered
