"""Reads and rewrites traced programs, which JAX calls jaxprs. No other package knows a primitive's name or parameters.

`_nesting` has the table of primitives that hold programs, and `_programs` builds `walk`, `rewrite` and `evaluate` on
it. `_primitives` says what the other primitives do. The remaining modules are analyses and edits that use those three.
"""

from jax.extend.core import get_opaque_trace_state as trace_state

from jaxpar._jaxpr._changes import Outline, changes, outline, output_digests
from jaxpar._jaxpr._edits import kernel_gradients_first, recompute_marked, recomputing, with_int32_scatters, with_masks
from jaxpar._jaxpr._facts import Crossing, Fact, Kind, Marker, Trait, marked, merged, vouching
from jaxpar._jaxpr._flow import Flow
from jaxpar._jaxpr._gathering import Gathering
from jaxpar._jaxpr._nesting import (
    Equation,
    Nest,
    Program,
    Variable,
    bare,
    blocks_of,
    nest_of,
    parts_of_scan,
    with_blocks,
)
from jaxpar._jaxpr._primitives import (
    Across,
    across,
    as_product,
    dimension_of,
    flops_of,
    is_cheap,
    is_division,
    is_scalar_broadcast,
    operations_of,
    rounds,
    takes_scalars,
    works_on_slices,
)
from jaxpar._jaxpr._programs import (
    Frames,
    Values,
    as_part_of,
    bound,
    call_again,
    evaluate,
    frames_of,
    makers_of_results,
    opened,
    part_of,
    pruned,
    refuse_hidden,
    retraced,
    run_edited,
    settled,
    variables,
)
from jaxpar._jaxpr._rounding import NARROW, cast_early, in_compute_type, rounded_late, used_only_as, with_wide_lookups
