"""What `plan` returns."""

from collections import Counter
from dataclasses import dataclass

from jaxpar.backend import Collective


@dataclass(frozen=True, repr=False)
class Plan:
    """What the compiler says of one train step. It prints as a table. Sizes are bytes on each device.

    Attributes:
        memory: By what takes it. "temporaries" are activations, gradients and gathered weights. A loss that crosses
            rows gets a short batch without padding, and what that step needs beyond the others is listed too.
        available: What JAX may use of a device.
        traffic: Each collective, with its `kind`, its `arrays`, its `group` of devices, the `times` that it runs in a
            step, and the bytes that a device has `sent` for it by then.
        flops: Those of a step's products and convolutions, on all devices together.
        cycles: A TPU compiler's estimate for a step's computation, without its collectives. None for a GPU.
    """

    hardware: str
    memory: dict[str, int]
    available: int
    traffic: tuple[Collective, ...]
    flops: float
    cycles: int | None
    _setting: str
    _peak: float

    @property
    def memory_per_device(self) -> int:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        return self.memory_per_device <= self.available

    @property
    def collectives(self) -> dict[str, int]:
        """How many of each kind run in a step, such as {"all-reduce": 3}."""
        counts: Counter[str] = Counter()
        for collective in self.traffic:
            counts[collective.kind] += collective.times
        return dict(sorted(counts.items()))

    def __repr__(self) -> str:
        lines = [f"A train step on {self.hardware}: {self._setting}.", "These are compiled figures, not timings.", ""]
        lines.append("Memory on each device")
        sizes = {**self.memory, "total": self.memory_per_device, "available": self.available}
        lines += [f"  {name:<24}{_size(size):>14}" for name, size in sizes.items() if size]
        lines.append("It fits." if self.fits else f"It doesn't fit. {self._advice()}")
        if self.traffic:
            lines += ["", f"{'Collectives':<22}{'in a step':>10}{'devices':>10}{'each sends':>14}"]
        for kind, group in sorted({(each.kind, each.group) for each in self.traffic}):
            alike = [each for each in self.traffic if (each.kind, each.group) == (kind, group)]
            times, sent = sum(each.times for each in alike), sum(each.sent for each in alike)
            lines.append(f"  {kind:<20}{times:>10,}{group:>10,}{_size(sent):>14}")
        floor = _rounded(1000 * self.flops / self._peak)
        lines += [
            "",
            f"A step has {_rounded(self.flops / 1e12)} TFLOP, which take {floor} ms at the chips' bfloat16 peak.",
        ]
        return "\n".join(lines)

    def _advice(self) -> str:
        if 2 * (self.memory["temporaries"] + self.memory["batch"]) > self.memory_per_device:
            return 'Try precision="bfloat16", remat, a higher accumulate or a smaller batch.'
        return 'Try strategy="fsdp", on more devices or in larger groups.'


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 1000 else f"{number:.4g}"


def _size(size: int) -> str:
    unit, name = next(
        (unit, name) for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if size >= unit or unit == 1e3
    )
    return f"{size / unit:,.2f} {name}"
