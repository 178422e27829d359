"""Which rows and weights are on which device, and how sums cross devices."""

from jaxpar.parallel._collectives import LANE_AXIS, Axis, global_mean, may_wrap, ratio, spread, sum_type, weighted_sums
from jaxpar.parallel._layout import (
    Batch,
    Layout,
    Selection,
    count_of,
    form_of,
    layout_of,
    mark,
    positions_of,
    real_slots,
    with_count,
)
from jaxpar.parallel._placement import LARGE, STRATEGIES, Devices, Placement, Slicing, SplitShapes, place, spread_over
from jaxpar.parallel._rows import (
    Holds,
    Padding,
    Role,
    RowAxis,
    Rows,
    Sites,
    batch_rows,
    current_rows,
    mask_rows,
    per_device,
    through_vmaps,
    using,
)

__all__ = ["global_mean", "per_device"]
