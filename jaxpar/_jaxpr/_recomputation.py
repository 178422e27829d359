"""Puts the blocks of a forward program under `jax.checkpoint`: those that are marked, or those that it finds."""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxpar._jaxpr._loads import Division, Origin, Weighed
from jaxpar._jaxpr._rounding import with_gradient_of
from jaxpar._jaxpr.primitives import multiplies_by_a_matrix
from jaxpar._jaxpr.programs import (
    DIFFERENTIATED,
    Nest,
    Program,
    Values,
    Variable,
    bare,
    blocks_of,
    constants_of,
    evaluate,
    nest_of,
    part_of,
    retraced,
    scope_of,
    variables,
    with_blocks,
    with_equations,
)

_RECOMPUTED, _KEPT = "jaxpar_remat", "jaxpar_kept"

LEVELS = ("light", "full", "host")


def recomputing(name: str) -> AbstractContextManager[Any]:
    """Marks what is traced inside as a block. Neighbouring equations of one name make one block."""
    return jax.named_scope(f"{_RECOMPUTED}:{name}")


def kept_by_light_remat(x: jax.Array) -> jax.Array:
    """Marks a result that costs as much to compute again as a product's does."""
    return checkpoint_name(x, _KEPT)


@dataclass(frozen=True)
class Recomputation:
    """An edit for a program whose arguments are weights, and whose constants hold the batch.

    Attributes:
        level: A block keeps its inputs ("full"), those and its products ("light"), or its inputs in the host's memory.
        is_marked: Whether the blocks are those of `recomputing`.
        learns: For each argument, whether it gets a gradient.
        in_order: Has the gradients of a block's weights computed before the backward pass is two blocks further. Left
            to itself, XLA puts many of them off, and what they are computed from stays in memory until then.
    """

    level: str
    is_marked: bool
    learns: Sequence[bool]
    in_order: bool

    def __call__(self, program: Program) -> Program:
        weighed = Weighed(program, [Origin.LEARNERS if x else Origin.NOTHING for x in self.learns], Origin.ROWS)
        if self.is_marked:
            return self._edited(program, weighed, _by_marks(weighed))
        division = weighed.divided(for_host=self.level == "host")
        # The backward pass starts with the last block, so nothing is gained by computing that again.
        spans = [span for span in division.spans if span.stop < len(program.eqns)]
        return self._edited(program, weighed, replace(division, spans=spans))

    def _edited(self, program: Program, weighed: Weighed, division: Division, in_scan: bool = False) -> Program:
        equations = list(program.eqns)
        for at, divisions in division.entered.items():
            inner = zip(blocks_of(equations[at]), weighed.loads[at].inside, divisions, strict=True)
            is_scan = nest_of(equations[at]) is Nest.SCAN
            equations[at] = with_blocks(equations[at], [self._edited(*each, is_scan) for each in inner])
        if not division.spans:
            return with_equations(program, equations)
        last_use = {x: at for at, equation in enumerate(equations) for x in variables(equation.invars)}
        last_use |= dict.fromkeys(variables(bare(program).outvars), len(equations))
        blocks: list[Program] = []
        for span in division.spans:
            own = equations[span.start : span.stop]
            blocks.append(
                part_of(program, own, [x for e in own for x in e.outvars if last_use.get(x, -1) >= span.stop])
            )

        def among(atoms: Sequence[Variable], origin: Origin) -> list[Variable]:
            return [x for x in atoms if weighed.origins[x] is origin]

        def run(inputs: Sequence[Any]) -> list[Any]:
            values, done = Values(constants_of(program)), 0
            values.set(bare(program).invars, inputs)
            for span, block, following in itertools.zip_longest(division.spans, blocks, blocks[1:]):
                values.run(equations[done : span.start])
                activations, done = among(block.invars, Origin.BOTH), span.stop
                weights = [x for x in among(following.invars if following else (), Origin.LEARNERS) if x in values]
                if self.in_order and activations and weights:  # The gradients pass the same barrier.
                    tied = [*activations, *weights]
                    values.set(tied, jax.lax.optimization_barrier(values.of(tied)))
                # Without its barrier, XLA would merge a block with its repetition. A loop keeps the two apart anyway.
                checkpoint = functools.partial(
                    jax.checkpoint, prevent_cse=not in_scan or (self.in_order and len(blocks) > 1)
                )
                compute, given = functools.partial(evaluate, block), values.of(block.invars)
                if self.level == "host":
                    results = _by_way_of_the_host(compute, given, [x in activations for x in block.invars])
                else:
                    results = checkpoint(compute, policy=_keeps_products if self.level == "light" else None)(given)
                values.set(block.outvars, results)
            values.run(equations[done:])
            return values.of(bare(program).outvars)

        return retraced(program, run)


def _by_marks(weighed: Weighed) -> Division:
    """Of marks within marks, the outermost counts."""
    spans, entered = [], dict[int, list[Division]]()
    for mark, group in itertools.groupby(enumerate(weighed.equations), lambda each: scope_of(each[1], _RECOMPUTED)):
        places = [at for at, _ in group]
        if mark is not None:
            spans.append(range(places[0], places[-1] + 1))
            continue
        nests = (at for at in places if nest_of(weighed.equations[at]) in DIFFERENTIATED and weighed.loads[at].inside)
        entered |= {at: list(map(_by_marks, weighed.loads[at].inside)) for at in nests}
    return Division(spans, entered, 0, 0)


def _keeps_products(primitive: Any, *_: Any, **params: Any) -> bool:
    is_kernel = primitive.name.startswith(("dot_product_attention", "pallas_call")) or params.get("name") == _KEPT
    return is_kernel or multiplies_by_a_matrix(primitive, **params)


def _by_way_of_the_host(compute: Callable[[Any], list[Any]], inputs: list[Any], is_sent: list[bool]) -> list[Any]:
    """Runs a block once for its values. Its gradients come from a second run, on the host's copies of its inputs.

    With JAX's own policy for this, XLA makes all copies at the end of the forward pass, except in a scan.
    """
    fixed = jax.lax.stop_gradient(inputs)
    copies = [jax.device_put(x, jax.memory.Space.Host) for x in itertools.compress(fixed, is_sent)]
    values, copies = jax.lax.optimization_barrier((compute(fixed), copies))

    @jax.checkpoint
    def again(inputs: list[Any], copies: list[Any]) -> list[Any]:
        back = iter(jax.device_put(copies, jax.memory.Space.Device))
        return compute(
            [with_gradient_of(x, next(back)) if sent else x for x, sent in zip(inputs, is_sent, strict=True)]
        )

    pairs = zip(values, again(inputs, copies), strict=True)
    return [with_gradient_of(y, x) if jnp.issubdtype(x.dtype, jnp.inexact) else x for x, y in pairs]
