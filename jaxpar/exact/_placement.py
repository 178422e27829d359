"""The option `Exact`, the placement that it asks for, and the check that this machine can keep its promise."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxpar._activity import doing
from jaxpar._errors import InputError, check_count
from jaxpar._trees import PyTree
from jaxpar.backend import repeatable_options, source_of_bits
from jaxpar.exact._lanes import over_lanes
from jaxpar.exact._sealing import on_any_slices
from jaxpar.exact._slices import Slices
from jaxpar.parallel import LANE_AXIS, Axis, Batch, Layout, Placement, SplitShapes

_CHECKED_LANES, _CHECKED_ROWS = 8, 4  # The rows of one lane.
_CHECKED_WIDTH = 840  # Any number of devices up to 8 divides it.


@dataclass(frozen=True)
class Exact:
    """Gives a run the same bits on any number of devices and hosts, under any strategy.

    The promise holds for one kind of chip and one jaxlib. A trainer first tries a small step on its devices, and is
    refused if the bits of that step depend on how it is split.

    Attributes:
        lanes: Into how many equal parts each batch is cut, and so the most devices that the run can use. Each device
            computes its lanes one after another. It belongs to the run, like the seed: another count gives other bits.
    """

    lanes: int = 8

    def __post_init__(self) -> None:
        check_count("lanes", self.lanes)
        object.__setattr__(self, "lanes", int(self.lanes))


def check_lanes(exact: Exact | None, devices: int) -> None:
    if exact is not None and devices > exact.lanes:
        raise InputError(
            f"An exact run of {exact.lanes} lanes can use at most {exact.lanes} devices, but it has {devices}. Ask for "
            f"fewer devices, or start a new run with {devices} lanes or more."
        )


class ExactPlacement(Placement):
    """A placement whose traced code is the program of one lane. Its other arguments are those of `Placement`."""

    def __init__(self, exact: Exact, *arguments: Any) -> None:
        super().__init__(*arguments)
        check_lanes(exact, len(self.devices))
        self.layout, self.axis = replace(self.layout, lanes=exact.lanes), Axis(LANE_AXIS)
        self.gathers_by_layer = False  # `_slices` does that, with no edit of the program.

    @property
    def compiler_options(self) -> dict[str, Any]:
        return super().compiler_options | repeatable_options(self.platform)

    def over_batch(
        self, fn: Callable[[PyTree, Batch], PyTree], split: SplitShapes, *, per_row: bool = False
    ) -> Callable[..., PyTree]:
        return functools.partial(over_lanes, fn, Slices(self.mesh, split), self.platform, per_row)

    def over_state(self, fn: Callable[..., PyTree], split: SplitShapes, step: jax.Array, *inputs: PyTree) -> PyTree:
        return on_any_slices(fn, Slices(self.mesh, split), self.platform, step, *inputs)

    def check_devices(self) -> None:
        """Each process checks its own devices. Between processes, the lanes' parts are only copied, never added."""
        own = tuple(self.own_devices[:_CHECKED_LANES])
        if fault := _fault_of(own, tuple(self.compiler_options.items()), self.weight_parts > 1):
            machine = source_of_bits(own[0])
            raise InputError(
                f"exact= can't keep its promise on this machine ({machine['chip']}, jaxlib {machine['jaxlib']}): in a "
                f"trial step, {fault} depended on how the lanes were split. Unset XLA_FLAGS or install another "
                "version of jax, or else leave out exact=."
            )


@functools.cache
def _fault_of(devices: tuple[Any, ...], options: tuple[Any, ...], is_split: bool) -> str | None:
    """Runs a small step with all lanes on these devices, and then each lane alone, as a device of its own would.

    NumPy adds up the single lanes in the order that `_lanes` promises, and every bit must agree.
    The result names a sum that doesn't, if there is one.
    """
    rng = np.random.default_rng(0)
    # The weight's gradient is large enough to be added lane after lane, and the other sum is added in a tree.
    weight, x = (
        rng.standard_normal((rows, _CHECKED_WIDTH), np.float32)
        for rows in (_CHECKED_WIDTH, _CHECKED_LANES * _CHECKED_ROWS)
    )
    with doing("checking that sums are exact", slow=True):
        small, large = _trial_step(devices, _CHECKED_LANES, dict(options), is_split)(weight, x)
        alone = _trial_step(devices[:1], 1, dict(options), False)
        smalls, larges = zip(*(alone(weight, rows) for rows in np.split(x, _CHECKED_LANES)), strict=True)
    tree = np.stack(smalls)
    while len(tree) > 1:
        tree = np.add(*np.split(tree, 2))
    if small.tobytes() != tree[0].tobytes():
        return "a batch statistic"
    return "a gradient" if large.tobytes() != functools.reduce(np.add, larges).tobytes() else None


def _trial_step(
    devices: tuple[Any, ...], lanes: int, options: dict[str, Any], is_split: bool
) -> Callable[..., list[np.ndarray]]:
    mesh, platform = Mesh(np.array(devices), ("devices",)), devices[0].platform
    layout = Layout(lanes * _CHECKED_ROWS, 1, len(devices), lanes)

    def one_lane(weight: jax.Array, batch: Batch) -> Any:
        y, pullback = jax.vjp(lambda weight: jnp.tanh(batch.data @ weight / 23), weight)
        # The sums come one after the other, as in a model, since sums that meet together are added in one way.
        small = Axis(LANE_AXIS).sum((y * y + y).sum(0))
        return small, Axis(LANE_AXIS).sum(pullback(jnp.where(small[0] == jnp.inf, 0, y))[0])

    split: SplitShapes = {(_CHECKED_WIDTH, _CHECKED_WIDTH): 1} if is_split and len(devices) > 1 else {}
    slices = Slices(mesh, split)
    step = jax.jit(functools.partial(over_lanes, one_lane, slices, platform, False), compiler_options=options)

    def run(weight: np.ndarray, x: np.ndarray) -> list[np.ndarray]:
        rows = layout.fill(len(x))[0]
        batch = jax.device_put(
            Batch(x[rows], rows.astype(np.int32), layout), NamedSharding(mesh, PartitionSpec("devices"))
        )
        return jax.device_get(step(jax.device_put(weight, NamedSharding(mesh, PartitionSpec())), batch))

    return run
