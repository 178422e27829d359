"""Edits to a traced program, a jaxpr. They reach every kind of model alike, and change none of its code."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.extend.core import primitives
from jax.interpreters import partial_eval
from jax.typing import DTypeLike

from jaxpar._trees import PyTree

Program = Any  # A jaxpr, with or without its constants: JAX's versions differ in which of the two a primitive holds.

CALLS = (primitives.scan_p, primitives.jit_p, primitives.remat_p)
"""Their arguments and results are those of their body, which is `params["jaxpr"]`."""
_VIEWS = ("slice", "dynamic_slice", "squeeze", "reshape", "transpose")


def run_edited(fn: Callable[[PyTree], PyTree], inputs: PyTree, edits: Sequence[Callable[[Program], Program]]) -> PyTree:
    """`fn(inputs)`, by way of its edited program, whose arguments are the leaves of `inputs`."""
    program, shapes = jax.make_jaxpr(fn, return_shape=True)(inputs)
    for edit in edits:
        program = edit(program)
    outputs = core.jaxpr_as_fun(program)(*jax.tree.leaves(inputs))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def bare(program: Program) -> Any:
    return getattr(program, "jaxpr", program)


def constants_of(program: Program) -> dict[core.Var, Any]:
    return dict(zip(bare(program).constvars, getattr(program, "consts", ()), strict=False))


def pruned(program: Program) -> Any:
    """Its jaxpr without what nothing reads, such as the weights that NNX's transforms hand back."""
    return partial_eval.dce_jaxpr(bare(program), [True] * len(bare(program).outvars), instantiate=True)[0]


def with_equations(program: Program, equations: Sequence[core.JaxprEqn]) -> Program:
    edited = bare(program).replace(eqns=list(equations))
    return edited if bare(program) is program else program.replace(jaxpr=edited)


def with_body(equation: core.JaxprEqn, body: Program) -> core.JaxprEqn:
    return equation.replace(params=equation.params | {"jaxpr": body})


def blocks_of(equation: core.JaxprEqn) -> list[Program]:
    """The programs inside it, with their constants."""
    values = (value if isinstance(value, tuple) else (value,) for value in equation.params.values())
    return [each for value in values for each in value if hasattr(each, "eqns")]


def with_int32_scatters(program: Program) -> Program:
    """Before jax 0.12, XLA aborts on a scatter with other indices, such as a sort's gradient, if rows don't divide."""

    def edited(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(edited, value))
        return with_int32_scatters(value) if hasattr(value, "eqns") else value

    equations = []
    for equation in bare(program).eqns:
        if equation.primitive.name.startswith("scatter") and equation.invars[1].aval.dtype != "int32":
            operand, indices, updates = equation.invars
            equations.append(equation_of(lambda x: jax.lax.convert_element_type(x, "int32"), [indices], equation))
            equation = equation.replace(invars=[operand, *equations[-1].outvars, updates])
        equations.append(equation.replace(params={name: edited(value) for name, value in equation.params.items()}))
    return with_equations(program, equations)


def variables(atoms: Iterable[Any]) -> list[core.Var]:
    """Each once, in order, and without the literals."""
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, core.Var)))


def equation_of(fn: Callable[..., Any], inputs: Sequence[Any], beside: core.JaxprEqn) -> core.JaxprEqn:
    """`fn`, which is one primitive, on these inputs. A profile shows it as a part of `beside`."""
    (equation,) = jax.make_jaxpr(fn)(*(atom.aval for atom in inputs)).eqns
    return equation.replace(invars=list(inputs), source_info=beside.source_info)


def checkpointed(
    program: Program, equations: Sequence[core.JaxprEqn], outputs: Sequence[core.Var], **options: Any
) -> core.JaxprEqn:
    """These equations of `program` under one `jax.checkpoint`, with its `policy` and `prevent_cse`."""
    made = {variable for equation in equations for variable in equation.outvars}
    inputs = [variable for variable in variables(v for each in equations for v in each.invars) if variable not in made]
    effects = {effect for equation in equations for effect in equation.effects}
    names = bare(program).debug_info.with_unknown_names()
    body = core.Jaxpr([], inputs, list(outputs), list(equations), effects, names)
    params = {"jaxpr": body, "differentiated": False, "policy": None, "prevent_cse": True} | options
    return core.new_jaxpr_eqn(inputs, list(outputs), primitives.remat_p, params, effects)


def used_only_as(program: Program, dtype: DTypeLike) -> list[bool]:
    """For each argument, whether it is cast to `dtype` before anything is computed from it."""
    otherwise = set(variables(bare(program).outvars))
    for equation in reversed(bare(program).eqns):
        inputs, name = equation.invars, equation.primitive.name
        if equation.primitive in CALLS:
            inside = used_only_as(equation.params["jaxpr"], dtype)
            inputs = [atom for atom, is_cast in zip(inputs, inside, strict=True) if not is_cast]
        is_cast = name == "convert_element_type" and equation.params["new_dtype"] == dtype
        if not is_cast and (name not in _VIEWS or equation.outvars[0] in otherwise):
            otherwise.update(variables(inputs))
    return [argument not in otherwise for argument in bare(program).invars]
