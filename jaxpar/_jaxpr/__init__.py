"""Reads and rewrites traced programs, which JAX calls jaxprs. No other package knows a primitive's name or parameters.

`programs` has the table of primitives that hold programs, and builds `walk`, `rewrite` and `evaluate` on it.
`primitives` says what the other primitives do. The remaining modules are analyses and edits that use those two.
"""

from jax.extend.core import get_opaque_trace_state as trace_state

from jaxpar._jaxpr import primitives, programs
from jaxpar._jaxpr._changes import Outline, changes, outline, output_digests
from jaxpar._jaxpr._edits import Gathering, kernel_gradients_first, with_int32_scatters, with_masks
from jaxpar._jaxpr._facts import Crossing, Fact, Kind, Marker, Trait, marked, merged, vouching
from jaxpar._jaxpr._flow import Flow
from jaxpar._jaxpr._loads import Origin, Weighed
from jaxpar._jaxpr._recomputation import LEVELS, Recomputation, kept_by_light_remat, recomputing
from jaxpar._jaxpr._rounding import (
    NARROW,
    cast_early,
    in_compute_type,
    rounded_late,
    used_only_as,
    with_gradient_of,
    with_wide_lookups,
)
from jaxpar._jaxpr.primitives import Across, as_product, flops_of, operations_of
from jaxpar._jaxpr.programs import Equation, Frames, Nest, Program, Values, Variable, frames_of, run_edited, variables
