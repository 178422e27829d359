"""How calls nest, and the three ways through a program: `walk` reads it, `rewrite` edits it, and `evaluate` runs it.

A *block* is a program that an equation holds, and an *atom* is what an equation reads: a variable or a literal. A
primitive that holds a block and isn't in the table here is `Nest.UNKNOWN`, which code must distrust or refuse.
"""

import enum
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
from jax.extend import core, source_info_util
from jax.interpreters import partial_eval

from jaxpar._errors import InputError, users_line
from jaxpar._internals import high_level_operation, with_high_level_params
from jaxpar._trees import PyTree

Program = Any  # A jaxpr, with or without its constants: JAX's versions differ in which of the two a primitive holds.
Equation = Any
Variable = Any
Value = TypeVar("Value")
Frames = list[tuple[str, int | None]]
Path = tuple[Equation, ...]
"""An equation, after those whose blocks it is in."""
Rule = Callable[[Equation, list[Any]], Sequence[Any]]
"""Gives the values of an equation's results from those of its arguments."""


class Nest(enum.Enum):
    """How an equation runs its blocks."""

    CALL = enum.auto()  # Once, on its own arguments.
    REMAT = enum.auto()  # Like a call, and again in the backward pass.
    CUSTOM = enum.auto()  # Like a call, but its derivative or its `vmap` follows a rule that no trace shows.
    SHARD_MAP = enum.auto()  # Once on each device, on that device's part of its arguments.
    COND = enum.auto()  # The first argument picks one block, which gets the other arguments.
    SCAN = enum.auto()
    WHILE = enum.auto()
    SOLVE = enum.auto()  # A linear system, with the blocks that apply and invert its matrix.
    COMBINER = enum.auto()  # A reduction or a scatter, whose block only joins two numbers.
    UNKNOWN = enum.auto()


DIFFERENTIATED = frozenset({Nest.CALL, Nest.REMAT, Nest.COND, Nest.SCAN})
"""JAX takes a gradient through the blocks of these, so an edit for the backward pass must reach into them."""

_NESTS = {
    **dict.fromkeys(("jit", "call", "closed_call", "eval_jaxpr"), Nest.CALL),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "remat_opt", "composite"), Nest.CUSTOM),
    "remat2": Nest.REMAT,
    "shard_map": Nest.SHARD_MAP,
    "cond": Nest.COND,
    "scan": Nest.SCAN,
    "while": Nest.WHILE,
    "custom_linear_solve": Nest.SOLVE,
}
_COMBINERS = ("reduce", "scatter", "select_and")
# JAX is turning primitives into "high-level" objects. These two count as the primitives that they replace. Any other,
# such as the next `custom_vjp`, is `Nest.CUSTOM`, and its block is what JAX will expand it to.
_REPLACED = {"RematTraced": "remat2", "CheckpointName": "name"}


def bare(program: Program) -> Any:
    """The jaxpr without its constants' values."""
    return getattr(program, "jaxpr", program)


def primitive_of(equation: Equation) -> str:
    if (operation := high_level_operation(equation)) is None:
        return equation.primitive.name
    return _REPLACED.get(type(operation).__name__, type(operation).__name__)


def params_of(equation: Equation) -> dict[str, Any]:
    return (high_level_operation(equation) or equation).params


def nest_of(equation: Equation) -> Nest | None:
    """None for an equation that holds no program."""
    name = primitive_of(equation)
    if _is_expanded(equation):
        return Nest.CUSTOM
    if not (blocks := blocks_of(equation)):
        return None
    nest = _NESTS.get(name, Nest.COMBINER if name.startswith(_COMBINERS) else Nest.UNKNOWN)
    if nest in (*DIFFERENTIATED, Nest.CUSTOM):  # A release of JAX may give a known name another meaning.
        counts = len(equation.invars) - (nest is Nest.COND), len(equation.outvars)
        if any((len(bare(block).invars), len(bare(block).outvars)) != counts for block in blocks):
            return Nest.UNKNOWN
    return nest


def blocks_of(equation: Equation) -> list[Program]:
    if not _is_expanded(equation):
        return [block for value in params_of(equation).values() for block in _programs_in(value)]
    kept = vars(high_level_operation(equation))  # Analyses compare its variables, so each must get the same block.
    if "jaxpar_block" not in kept:
        with equation.ctx.manager:
            expand = jax.make_jaxpr(lambda *inputs: equation.primitive.to_lojax(*inputs, **equation.params))
            kept["jaxpar_block"] = expand(*(atom.aval for atom in equation.invars))
    return [kept["jaxpar_block"]]


def with_blocks(equation: Equation, blocks: Sequence[Program]) -> Equation:
    """The equation with these in place of its `blocks_of`. Those of a high-level `Nest.CUSTOM` can't be replaced."""
    assert not _is_expanded(equation)
    rest = iter(blocks)
    params = {
        name: jax.tree.map(lambda _: next(rest), value) if _programs_in(value) else value
        for name, value in params_of(equation).items()
    }
    if high_level_operation(equation) is None:
        return equation.replace(params=params)
    return with_high_level_params(equation, params)


def parts_of_scan(scan: Equation) -> tuple[int, int]:
    """How many of its arguments all turns share, and how many they carry. Each turn gets a slice of the others.

    They are told apart by their numbers of axes, since JAX's versions store these counts in different ways.
    """

    def unsliced(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(len(shape_of(x)) == len(shape_of(y)) for x, y in zip(outer, inner, strict=True))

    body = bare(blocks_of(scan)[0])
    carried = unsliced(scan.outvars, body.outvars)
    return unsliced(scan.invars, body.invars) - carried, carried


def shape_of(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _is_expanded(equation: Equation) -> bool:
    operation = high_level_operation(equation)
    return operation is not None and type(operation).__name__ not in _REPLACED


def _programs_in(value: Any) -> list[Program]:
    return [each for each in (value if isinstance(value, tuple | list) else (value,)) if hasattr(each, "eqns")]


def walk(equations: Iterable[Equation], keeps: Callable[[Equation], Any] = lambda _: True) -> Iterator[Path]:
    """Each of these equations and all inside them, in order. One that `keeps` rejects is left out with its blocks."""
    for equation in filter(keeps, equations):
        yield (equation,)
        for block in blocks_of(equation):
            yield from ((equation, *path) for path in walk(block.eqns, keeps))


def rewrite(
    program: Program, rule: Callable[[Equation], Sequence[Equation]], into: Collection[Nest] = DIFFERENTIATED
) -> Program:
    """Replaces each equation by those that `rule` gives for it, here and in the blocks of the nests in `into`."""
    equations: list[Equation] = []
    for equation in program.eqns:
        if nest_of(equation) in into:
            equation = with_blocks(equation, [rewrite(block, rule, into) for block in blocks_of(equation)])
        equations += rule(equation)
    return with_equations(program, equations)


def bound(equation: Equation, inputs: Sequence[Any]) -> list[Any]:
    """The rule that applies the equation's own primitive."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def _itself(atom: Any, value: Any) -> Any:
    return value


def evaluate(
    program: Program, inputs: Sequence[Any], rule: Rule = bound, constant: Callable[[Any, Any], Any] = _itself
) -> list[Any]:
    """Runs the program on arrays, or on whatever `rule` takes in their place. Blocks are left to `rule`.

    `constant` makes such a value for a literal or a constant, from its atom and its array.
    """
    values = Values({atom: constant(atom, value) for atom, value in constants_of(program).items()})
    values.set(bare(program).invars, inputs)
    values.run(program.eqns, rule, constant)
    return values.of(bare(program).outvars, constant)


def eagerly(program: Program, inputs: Sequence[Any]) -> list[Any]:
    """Runs the program one operation at a time, and lets go of each array after its last use, as Python would."""
    return jax.core.eval_jaxpr(bare(program), getattr(program, "consts", ()), *inputs)


class Values(dict[Variable, Any]):
    """The values of a program's variables, as far as it has run."""

    def of(self, atoms: Sequence[Any], constant: Callable[[Any, Any], Any] = _itself) -> list[Any]:
        return [constant(atom, atom.val) if isinstance(atom, core.Literal) else self[atom] for atom in atoms]

    def set(self, variables: Sequence[Variable], values: Sequence[Any]) -> None:
        self.update(zip(variables, values, strict=True))

    def run(self, equations: Iterable[Equation], rule: Rule = bound, constant: Callable[..., Any] = _itself) -> None:
        for equation in equations:
            with as_part_of(equation):
                self.set(equation.outvars, rule(equation, self.of(equation.invars, constant)))


def call_again(equation: Equation, inputs: list[Any], run: Callable[..., list[Any]], **options: Any) -> list[Any]:
    """Applies a remat, a cond or a scan to inputs that may be pytrees, with `run(block, inputs)` for each block.

    `options` overrule the scan's own.
    """
    nest, params = nest_of(equation), params_of(equation)
    blocks = [functools.partial(lambda block, *inputs: run(block, list(inputs)), each) for each in blocks_of(equation)]
    if nest is Nest.REMAT:
        return jax.checkpoint(blocks[0], policy=params["policy"], prevent_cse=bool(params["prevent_cse"]))(*inputs)
    if nest is Nest.COND:
        return jax.lax.switch(inputs[0], blocks, *inputs[1:])
    shared, carried = parts_of_scan(equation)

    def turn(carry: list[Any], own: list[Any]) -> tuple[list[Any], list[Any]]:
        results = blocks[0](*inputs[:shared], *carry, *own)
        return results[:carried], results[carried:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")} | options
    last, stacked = jax.lax.scan(turn, inputs[shared : shared + carried], inputs[shared + carried :], **options)
    return [*last, *stacked]


def settled(
    turn: Callable[[list[Value]], list[Value]],
    inputs: list[Value],
    parts: tuple[int, int],
    either: Callable[[Value, Value], Value],
) -> list[Value]:
    """For an analysis of a loop: its results, once another `turn` teaches nothing new about what it carries.

    `parts` is as in `parts_of_scan`, and `either` describes a value that may be one or the other of two.
    """
    shared, carried = parts
    while True:
        outputs, before = turn(inputs), inputs[shared : shared + carried]
        if (carries := list(map(either, before, outputs))) == before:
            return [*carries, *outputs[carried:]]
        inputs = [*inputs[:shared], *carries, *inputs[shared + carried :]]


def run_edited(fn: Callable[[PyTree], PyTree], inputs: PyTree, edits: Sequence[Callable[[Program], Program]]) -> PyTree:
    """`fn(inputs)`, by way of its edited program, whose arguments are the leaves of `inputs`."""
    program, shapes = jax.make_jaxpr(fn, return_shape=True)(inputs)
    for edit in edits:
        program = edit(program)
    return jax.tree.unflatten(jax.tree.structure(shapes), evaluate(program, jax.tree.leaves(inputs)))


def retraced(program: Program, run: Callable[[Sequence[Any]], list[Any]]) -> Program:
    """The program of `run`, a function of this one's arguments, in a form that can take this one's place."""
    new = jax.make_jaxpr(lambda *inputs: run(inputs))(*(x.aval for x in bare(program).invars))
    return new if bare(program) is not program or new.consts else bare(new)


def refuse_hidden(equation: Equation, is_needed: Callable[[Equation], Any], purpose: str) -> None:
    """Raises if an unknown primitive holds an equation that `purpose` would have to change."""
    if nest_of(equation) is Nest.UNKNOWN and any(is_needed(path[-1]) for path in walk([equation])):
        raise InputError(
            f"The code at {users_line(frames_of([equation]))} runs inside JAX's {primitive_of(equation)}, where jaxpar "
            f"can't {purpose}. Move that operation out of it."
        )


def constants_of(program: Program) -> dict[Variable, Any]:
    return dict(zip(bare(program).constvars, getattr(program, "consts", ()), strict=False))


def variables(atoms: Iterable[Any]) -> list[Variable]:
    """The variables among these atoms, each once and in order."""
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, core.Var)))


def pruned(program: Program) -> Program:
    """Its bare jaxpr without what nothing reads, such as the weights that NNX's transforms hand back."""
    return partial_eval.dce_jaxpr(bare(program), [True] * len(bare(program).outvars), instantiate=True)[0]


def opened(program: Program) -> tuple[Program, list[Any]]:
    """The pruned program with its constants as its first arguments, and their values."""
    jaxpr = bare(program)
    return pruned(part_of(jaxpr, jaxpr.eqns, jaxpr.outvars, [*jaxpr.constvars, *jaxpr.invars])), list(program.consts)


def with_equations(program: Program, equations: Sequence[Equation]) -> Program:
    edited = bare(program).replace(eqns=list(equations), is_high=bare(program).is_high or _has_high_level(equations))
    return edited if bare(program) is program else program.replace(jaxpr=edited)


def read_by(equations: Sequence[Equation]) -> list[Variable]:
    """The variables that these equations read and don't make themselves."""
    made = {variable for equation in equations for variable in equation.outvars}
    return [x for x in variables(atom for equation in equations for atom in equation.invars) if x not in made]


def part_of(program: Program, equations: Sequence[Equation], results: Sequence[Any], inputs: Any = None) -> Program:
    """A program of these of its equations. By default, its arguments are whatever they read from the others."""
    inputs = read_by(equations) if inputs is None else inputs
    effects = {effect for equation in equations for effect in equation.effects}
    names = bare(program).debug_info.with_unknown_names()
    return core.Jaxpr([], inputs, list(results), list(equations), effects, names, _has_high_level(equations))


def _has_high_level(equations: Sequence[Equation]) -> bool:
    """JAX expands such equations only in a program which says that it has some."""
    return any(each.primitive.is_high(*(atom.aval for atom in each.invars), **each.params) for each in equations)


def equation_of(fn: Callable[..., Any], inputs: Sequence[Any], beside: Equation, outputs: Any = None) -> Equation:
    """An equation that applies `fn`, which is one primitive, to these atoms. A profile shows it as part of `beside`."""
    with beside.ctx.manager:
        (equation,) = jax.make_jaxpr(fn)(*(atom.aval for atom in inputs)).eqns
    return equation.replace(invars=list(inputs), outvars=outputs, source_info=beside.source_info)


def checkpointed(program: Program, equations: Sequence[Equation], outputs: Sequence[Any], **options: Any) -> Equation:
    """One equation that runs these of the program's equations under `jax.checkpoint`, with its `options`."""
    (remat,) = jax.make_jaxpr(jax.checkpoint(jax.lax.neg, **options))(1.0).eqns
    if nest_of(remat) is not Nest.REMAT:
        raise InputError(f"jaxpar doesn't know jax {jax.__version__}'s jax.checkpoint. Install jaxpar again.")
    block = part_of(program, equations, outputs)
    return with_blocks(remat, [block]).replace(invars=block.invars, outvars=list(outputs), effects=block.effects)


def as_part_of(equation: Equation) -> AbstractContextManager[Any]:
    """What is traced inside has the equation's name in a profile, and its line in an error."""
    names = source_info_util.current_name_stack() + equation.source_info.name_stack
    return source_info_util.user_context(equation.source_info.traceback, name_stack=names)


def scope_of(equation: Equation, prefix: str | tuple[str, ...]) -> str | None:
    """The outermost `jax.named_scope` around the equation whose name starts like this."""
    return next((scope.name for scope in equation.source_info.name_stack.stack if scope.name.startswith(prefix)), None)


def frames_of(path: Sequence[Equation]) -> Frames:
    """The files and lines of the calls that made the last of these equations, from the innermost."""
    tracebacks = (equation.source_info.traceback for equation in reversed(path))
    return [(frame.file_name, frame.line_num) for each in tracebacks if each for frame in each.frames]


def makers_of_results(program: Program) -> list[Frames]:
    """For each of the program's results, the calls that made it. One that it only passes on has none."""
    makers = {id(result): equation for equation in program.eqns for result in equation.outvars}
    return [frames_of([makers[id(x)]] if id(x) in makers else []) for x in bare(program).outvars]
