"""Placement: the mesh, which rows and weights are where, and how sums cross devices."""

from jaxpar.parallel._batch import Batch, Selection, count_of, layout_of, mark, positions_of, real_slots, with_count
from jaxpar.parallel._collectives import Axis, global_mean, may_wrap, ratio, spread, sum_type, weighted_sums
from jaxpar.parallel._exact._flat import Values, as_part_of, bound
from jaxpar.parallel._exact._setting import Exact
from jaxpar.parallel._exact._stages import parts_of_scan
from jaxpar.parallel._gathering import Gathering
from jaxpar.parallel._layout import Layout, Shares
from jaxpar.parallel._ordering import kernel_gradients_first
from jaxpar.parallel._per_device import per_device
from jaxpar.parallel._placement import STRATEGIES, Placement, lanes_of, place, spread_over
from jaxpar.parallel._programs import (
    CALLS,
    Program,
    bare,
    blocks_of,
    checkpointed,
    constants_of,
    equation_of,
    pruned,
    run_edited,
    used_only_as,
    variables,
    with_body,
    with_equations,
    with_int32_scatters,
)
from jaxpar.parallel._row_axis import VOUCHED, Holds, Role, RowAxis, Sites, through_vmaps
from jaxpar.parallel._rows import Rows, batch_rows, current_rows, mask_rows, using
from jaxpar.parallel._slicing import LARGE

__all__ = ["global_mean", "per_device"]
