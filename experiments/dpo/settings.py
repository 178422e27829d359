from dataclasses import dataclass

from experiments.shared.tuning_settings import TuningSettings


@dataclass(frozen=True, kw_only=True)
class DpoSettings(TuningSettings):
    batch_size: int = 8
    """Pairs per step, over all devices."""
    length: int = 1024
    """The most tokens in a prompt with one of its answers. A longer one is an error."""
    cut: bool = False
    """Cut a longer one off at --length instead. It is still an error if none of its answer is left."""
    beta: float = 0.1
    """The factor on the margin. A higher one keeps the model nearer to where it started."""

    def check(self) -> None:
        super().check()
        self.require_positive("beta")
