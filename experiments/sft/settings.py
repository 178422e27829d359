from dataclasses import dataclass

from experiments.shared.tuning_settings import TuningSettings


@dataclass(frozen=True, kw_only=True)
class SftSettings(TuningSettings):
    length: int = 1024
    """The tokens in a row, which holds several examples. A longer example is an error."""
    cut: bool = False
    """Cut a longer example off at --length instead. It is still an error if none of its answer is left."""
