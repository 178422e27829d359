"""When `fit` logs and validates."""

from dataclasses import dataclass

from jaxpar._errors import check_count


@dataclass(frozen=True)
class Timetable:
    log_every: int
    val_every_steps: int | None
    val_every_epochs: int | None

    def __post_init__(self) -> None:
        for name, interval in vars(self).items():
            check_count(name, interval, optional=name != "log_every")

    def validates(self, step: int, finished_epoch: int | None) -> bool:
        by_steps = self.val_every_steps and step % self.val_every_steps == 0
        by_epochs = finished_epoch and self.val_every_epochs and finished_epoch % self.val_every_epochs == 0
        return bool(by_steps or by_epochs)
