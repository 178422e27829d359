"""A trace of a range of steps, for TensorBoard's profile plugin or Perfetto."""

import contextlib
import logging
from collections.abc import Callable, Sequence

import jax

from jaxpar._errors import InputError, check_count
from jaxpar.storage import Location

_log = logging.getLogger("jaxpar")


class Profile:
    def __init__(self, steps: Sequence[int], run: Location | None) -> None:
        if not isinstance(steps, Sequence) or len(steps) != 2:
            raise InputError(f"profile must be the first and the last step to trace, like (10, 12), not {steps!r}.")
        check_count("profile's first step", steps[0])
        check_count("profile's last step", steps[1], steps[0])
        if run is None:
            raise InputError("A profile is written into the run folder. Give the trainer one with out=.")
        self._first, self._last = steps
        self._folder, self._tracing, self._traced = run / "tensorboard", False, False
        self._filling = contextlib.ExitStack()

    def follow(self, taken: int, finish_steps: Callable[[], None]) -> None:
        """Starts or stops the trace if that is due once `taken` steps are done."""
        if self._tracing != (self._first - 1 <= taken < self._last):
            finish_steps()
            if self._tracing:
                self._stop()
            else:
                path = self._filling.enter_context(self._folder.filling())
                jax.profiler.start_trace(path, create_perfetto_trace=True)
                self._tracing = self._traced = True

    def close(self) -> None:
        if self._tracing:
            self._stop()
        elif not self._traced:
            _log.warning("No profile was written: this fit took none of the steps %d to %d.", self._first, self._last)

    def _stop(self) -> None:
        self._tracing = False
        with self._filling:
            jax.profiler.stop_trace()
        _log.info("The profile is in %s.", self._folder / "plugins" / "profile")
