import math
from dataclasses import dataclass
from typing import Annotated

import tyro

from experiments.shared.tuning_settings import TuningSettings


@dataclass(frozen=True, kw_only=True)
class GrpoSettings(TuningSettings):
    # Opening a run never runs code that the run names, so `eval` must be given the rewards again.
    NOT_SAVED = (*TuningSettings.NOT_SAVED, "reward")

    reward: Annotated[tuple[str, ...], tyro.conf.arg(metavar="FILE.py:FUNCTION ...")] = ()
    """Reward functions as TRL takes them, such as rewards.py:is_correct. Their results are added."""
    batch_size: int = 8
    """Prompts per step, over all devices."""
    length: int = 1024
    """The most tokens in a prompt. A longer one is an error."""
    completions: int = 8
    """How many answers are drawn for each prompt, and compared with each other."""
    sampling_temperature: float = 1.0
    """The temperature at which those answers are drawn."""

    def check(self) -> None:
        super().check()
        self.require_positive("sampling_temperature")
        self.require_between(2, math.inf, "completions")
