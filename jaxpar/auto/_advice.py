"""Says what takes the memory of a step that doesn't fit, and names the nearest things that would."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import jax

from jaxpar._errors import InputError, in_units
from jaxpar.auto._estimate import Choice, Estimate
from jaxpar.auto._search import MARGIN, Search
from jaxpar.backend import capacity_of, is_out_of_memory

_MOST_DEVICES = 16384
_CAUTION = 1.15  # On the temporaries of a step that hasn't been compiled.


@contextlib.contextmanager
def explaining(estimate_of_the_step: Callable[[], Estimate]) -> Iterator[None]:
    """Turns XLA's error for too little memory into one that says what to change."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        estimate = estimate_of_the_step()
        search = Search(estimate, capacity_of(estimate.forward.placement.own_devices))
        choice, said = Choice.of(estimate.forward), str(error).strip().partition("\n")[0][:200].rstrip(".")
        # Whatever was expected of the step, it needs more than there is.
        search.sizes[choice] = round(max(search.expected(choice), (1 + MARGIN) * search.limit))
        advice = shortage(search, choice, is_compiled=False)
        raise InputError(f"A device ran out of memory ({said}). {advice}") from error


def shortage(search: Search, choice: Choice, *, is_compiled: bool = True) -> str:
    estimate, size = search.estimate, search.sizes.get(choice) or search.expected(choice)
    given, guessed = estimate.given(choice), estimate.temporaries(choice)
    factor = max(size - sum(given.values()), 0) / max(sum(guessed.values()), 1)
    parts = sorted((given | {name: factor * x for name, x in guessed.items()}).items(), key=lambda part: -part[1])
    listed = ", ".join(f"{name} {in_units(part)}" for name, part in parts if part > size / 100)
    needs = f"{'' if is_compiled else 'about '}{in_units(size)} on a device that has {in_units(search.limit)}"
    *others, last = [*_nearest(search)] or ["a smaller model"]
    fixes = f"{'; '.join(others)}; or {last}" if others else last
    return f"With {choice}, the step needs {needs}: {listed}. It should fit with {fixes}.{''.join(_hints(estimate))}"


def _nearest(search: Search) -> Iterator[str]:
    estimate, options, layout = search.estimate, search.estimate.options, search.estimate.layout

    def fitting(other: Estimate, choices: list[Choice] | None = None) -> Choice | None:
        sizes = ((x, search.expected(x, 1 / _CAUTION, other)) for x in choices or other.choices())
        return next((x for x, size in sizes if size <= search.usable), None)

    free = replace(options, strategy="auto", fsdp_group=None, remat=None, remat_level=None, accumulate=None)
    kept = estimate.choices()
    if (more := [x for x in estimate.choices(free) if x not in kept]) and (choice := fitting(estimate, more)):
        yield f'{choice}, which strategy="auto" may choose if no other option fixes them'
    if estimate.batch is not None:
        step = layout.microbatches * layout.by_lane.devices
        sizes = (rows * step for rows in _below(estimate.rows))
        if size := next((x for x in sizes if fitting(estimate.changed(batch_size=x))), None):
            yield f"batch_size={size}"
        length = max((size for x in jax.tree.leaves(estimate.batch) for size in x.shape[1:]), default=0)
        if short := next((x for x in _below(length) if fitting(estimate.changed(size=x / length))), None):
            yield f"examples whose longest axis has a length of {short:,} in place of {length:,}"
    counts = (layout.devices << power for power in range(1, _MOST_DEVICES.bit_length()))
    for count in (count for count in counts if count <= (layout.lanes or _MOST_DEVICES)):
        if fitting(other := estimate.changed(devices=count)) or fitting(other, other.choices(free)):
            yield f"{count:,} devices" + ("" if fitting(other) else ' and strategy="auto", with nothing else fixed')
            break


def _below(number: int) -> list[int]:
    """Round numbers below this one, from the largest: four between each two powers of 2."""
    round_ones = {math.ceil(part * 2**power / 4) for power in range(number.bit_length()) for part in range(4, 8)}
    return sorted((x for x in round_ones if x < number), reverse=True)


def _hints(estimate: Estimate) -> Iterator[str]:
    if estimate.forward.precision.name == "float32" and estimate.batch is not None:
        yield ' precision="bfloat16" would halve the activations.'
    if estimate.options.exact is not None and not estimate.options.remat and estimate.batch is not None:
        yield " In an exact run, remat=True, accumulate and more lanes save memory too, but give other bits."
    if estimate.forward.placement.platform == "gpu":
        yield " JAX takes 75% of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION gives another share."
