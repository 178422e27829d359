"""What `check` returns."""

import textwrap
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Outcome:
    """One comparison. `fault` names the first place that differs and the fix; it is None if all agrees."""

    comparison: str
    fault: str | None = None


@dataclass(frozen=True, repr=False)
class CheckReport:
    """Print it to read what was compared, what differs, and the fix.

    Attributes:
        collectives: How many of each kind the compiled train step holds, such as `{"all-reduce": 5}`.
        memory_per_device: The bytes of state, batch and temporaries that the compiler plans; None if unknown.
    """

    _outcomes: tuple[Outcome, ...]
    _setting: str = ""
    collectives: dict[str, int] = field(default_factory=dict)
    memory_per_device: int | None = None

    @property
    def ok(self) -> bool:
        return not any(outcome.fault for outcome in self._outcomes)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = ["The check passed." if self.ok else "The check failed."]
        for outcome in self._outcomes:
            lines.append(f"  {'FAILED' if outcome.fault else 'ok':<8}{outcome.comparison}")
            if outcome.fault:
                lines.append(textwrap.indent(outcome.fault, " " * 10))
        if self._setting:
            collectives = ", ".join(f"{count} {kind}" for kind, count in self.collectives.items())
            memory = "unknown" if self.memory_per_device is None else f"{self.memory_per_device / 1e6:,.2f} MB"
            lines += [
                f"One train step {self._setting}:",
                f"  collectives: {collectives or 'none'}",
                f"  memory per device: {memory}",
            ]
        return "\n".join(lines)
