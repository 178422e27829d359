"""The public option."""

from dataclasses import dataclass

from jaxpar._errors import check_count


@dataclass(frozen=True)
class Exact:
    """Gives a run the same bits on any number of devices and hosts, under any strategy.

    The promise holds for one kind of chip and one jaxlib.

    Attributes:
        lanes: Into how many equal parts each batch is cut, and so the most devices that the run can use. Each device
            computes its lanes one after another. It belongs to the run, like the seed: another count gives other bits.
    """

    lanes: int = 8

    def __post_init__(self) -> None:
        check_count("lanes", self.lanes)
        object.__setattr__(self, "lanes", int(self.lanes))
