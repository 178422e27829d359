from dataclasses import dataclass

import jaxpar
from experiments.shared.settings import Settings


@dataclass(frozen=True, kw_only=True)
class DigitsSettings(Settings):
    epochs: int | None = 12
    """The run's total length in passes over the data."""
    learning_rate: float = 0.05
    """SGD's rate, which halves every four epochs."""

    def check(self) -> None:
        super().check()
        self.require_positive("learning_rate")
        if self.data is not None:
            raise jaxpar.InputError("digits has its own data and takes no --data. For your images, run cifar.")
