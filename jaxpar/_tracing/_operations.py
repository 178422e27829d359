"""What one operation does to the rows.

The trace has a large prime number of rows, so an axis holds the rows exactly if that prime divides its size.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxpar._tracing._facts import UNEVEN, Fact, Trait, merged

# Each only moves or casts its first input.
_COPIES = {"broadcast_in_dim", "convert_element_type", "copy", "name", "reshape", "squeeze", "stop_gradient"}
_COPIES |= {"reshard", "sharding_constraint", "transpose"}
_KEEP_ROWS_APART = {"concatenate", "slice", "split", "tile"}
_DRAWS = {"random_bits", "random_fold_in", "random_gamma", "random_split"}


def shape_of(variable: Any) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


class Operations:
    def __init__(self, rows: int) -> None:
        self._rows = rows

    def axis_in(self, shape: Sequence[int]) -> int | None:
        return next((axis for axis, size in enumerate(shape) if size and size % self._rows == 0), None)

    def constant(self, value: Any) -> Fact:
        if not np.ndim(value) and not isinstance(value, jax.Array) and value == self._rows:
            # This is `len(x)`. As an integer, it usually only makes an index positive.
            return Fact(Trait.LOCAL | Trait.MIXED if np.asarray(value).dtype.kind == "f" else Trait.LOCAL)
        if isinstance(value, jax.Array) or (axis := self.axis_in(np.shape(value))) is None:
            return Fact()
        by_row = np.moveaxis(np.asarray(value), axis, 0)  # From NumPy, such as its random numbers.
        return Fact(Trait.PLACE if (by_row != by_row[0]).any() else Trait(0))

    def result(self, equation: Any, inputs: list[Fact], shape: tuple[int, ...]) -> Fact:
        """The fact of the output that has this shape."""
        name, axis = equation.primitive.name, self.axis_in(shape)
        if name.startswith(("gather", "scatter")):
            inputs = [inputs[0], inputs[1]._replace(traits=inputs[1].traits & ~Trait.PLACE), *inputs[2:]]
        operands = list(zip(inputs, map(shape_of, equation.invars), strict=True))
        with_rows = [(fact, own) for fact, own in operands if self.axis_in(own) is not None]
        has_local_rows = any(Trait.LOCAL in fact.traits for fact, _ in with_rows)
        run = None if axis is None else self._run(equation, with_rows, shape, axis)

        traits, fields, *_ = merged(inputs)
        if (has_local_rows and self._combines(equation, shape)) or self._rejoins(equation, operands, axis):
            traits |= Trait.MIXED
        if name == "iota" and self.axis_in([shape[equation.params["dimension"]]]) is not None:
            traits |= Trait.PLACE
        if name in _DRAWS and axis is not None and not has_local_rows:
            traits |= Trait.NOISE
        if has_local_rows and ((name == "reshape" and not run) or (name in ("slice", "split") and axis is None)):
            starts = zip(equation.params.get("start_indices", ()), operands[0][1], strict=False)
            return Fact(
                traits | Trait.CUT, fields, is_tail=any(start and not size % self._rows for start, size in starts)
            )
        return Fact(traits, fields, inputs[0].copy_of if name in _COPIES else None, run)

    def _combines(self, equation: Any, shape: tuple[int, ...]) -> bool:
        """For an operation on local rows: whether one row's result depends on another row."""
        if math.prod(shape) and math.prod(shape) % self._rows**2 == 0:  # Each row meets each.
            return True
        if equation.primitive.name.startswith("scatter"):
            return self.axis_in(shape) is None
        first = shape_of(equation.invars[0])
        return self.axis_in([first[axis] for axis in _spanned(equation)]) is not None

    def _rejoins(self, equation: Any, operands: list[tuple[Fact, Any]], axis: int | None) -> bool:
        """Whether rows that were cut out come back in another place, as in `x - x[0]` or `jnp.roll`."""
        if axis is None:
            return False
        if equation.primitive.name == "concatenate":
            return axis == equation.params["dimension"] and operands[0][0].is_tail
        return any(Trait.LOCAL | Trait.CUT in fact.traits and self.axis_in(own) is None for fact, own in operands)

    def _run(self, equation: Any, inputs: list[tuple[Fact, Any]], shape: tuple[int, ...], axis: int) -> int | None:
        name, runs = equation.primitive.name, []
        for fact, own in inputs:
            own_axis = self.axis_in(own)
            assert own_axis is not None
            run, is_alike = fact.run or own[own_axis] // self._rows, own[own_axis] == shape[axis]
            if run == UNEVEN:
                if is_alike or name not in ("slice", "split"):
                    return UNEVEN
                continue
            if name == "reshape":
                run, rest = divmod(run * math.prod(own[own_axis + 1 :]), max(math.prod(shape[axis + 1 :]), 1))
                run = 0 if rest else run
            elif name not in _KEEP_ROWS_APART and not (fact.run and is_alike):
                continue
            runs.append(run)
        if name == "concatenate" and equation.params["dimension"] == axis and len(set(runs)) > 1:
            return UNEVEN
        return next((run for run in runs if run and shape[axis] % (self._rows * run) == 0), None)


def _spanned(equation: Any) -> Sequence[int]:
    """The axes of its first input along which an operation combines entries."""
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        return params["dimension_numbers"][0][0]
    if name.startswith(("reduce_", "argm")):
        return params.get("axes", ())
    if name.endswith("top_k"):
        return [params.get("axis", params.get("reduction_dimension", -1))]
    if name == "rev":
        return params["dimensions"]
    return [params["axis"]] if name.startswith("cum") else [params["dimension"]] if name == "sort" else ()
