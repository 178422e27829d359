"""A *site* is a place where jaxpar must know an array's rows: a layer's input, a term, a metric or an output.

A `Recorder` notes the sites of an abstract trace, and `KnownSites` answers for the same sites in the real one.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, field

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxpar._tracing._flow import PREFIX, ROW_BY_ROW, STATISTIC, Fact, Flow, Trait
from jaxpar._trees import PyTree
from jaxpar.parallel._row_axis import Holds, RowAxis, Sites, through_vmaps


@dataclass
class Site:
    """
    Attributes:
        is_result: Whether the user's function returned its array.
        parts: How many entries `mask_rows` had in scope for each row.
        maps: The sizes of the `vmap`s that its array goes through, from the outermost.
    """

    what: str
    shape: tuple[int, ...]
    is_result: bool
    parts: int
    maps: tuple[int, ...] = ()
    fact: Fact = field(default_factory=Fact)
    where: RowAxis | None = None


class Recorder(Sites):
    """
    Attributes:
        momenta: By marker, that of each batch norm whose variance is the fast one.
    """

    is_survey = True

    def __init__(self, rows: int, gathered_rows: int) -> None:
        self._rows, self._gathered_rows = rows, gathered_rows
        self._sites: list[Site] = []
        self._norms = itertools.count()
        self.momenta: dict[str, float] = {}

    def find(self, x: jax.Array, what: str, count: int, *, is_result: bool = False) -> RowAxis:
        site = Site(what, x.shape, is_result, count // self._rows or 1)
        self._sites.append(site)

        def note(maps: tuple[int, ...]) -> None:
            site.maps = max(site.maps, maps, key=len)

        marked = checkpoint_name(x, f"{PREFIX}{len(self._sites) - 1}")
        through_vmaps(x, note)
        return RowAxis(Holds.UNKNOWN, marked=marked)

    def statistics(self, mean: jax.Array, var: jax.Array, fast_momentum: float | None) -> tuple[jax.Array, jax.Array]:
        """Stands for a batch norm's update of its running statistics."""
        name = f"{STATISTIC} {next(self._norms)}"
        if fast_momentum is not None:
            self.momenta[name] = fast_momentum
        return checkpoint_name(mean, f"{name} mean"), checkpoint_name(var, f"{name} var")

    def row_by_row(self, results: PyTree) -> PyTree:
        return checkpoint_name(results, ROW_BY_ROW)

    def resolved(self, flow: Flow) -> list[Site]:
        for number, site in enumerate(self._sites):
            site.fact, outside = flow.marked.get(f"{PREFIX}{number}", (Fact(), site.shape))
            site.where = self._where(site, flow, outside)
        return self._sites

    def _where(self, site: Site, flow: Flow, outside: tuple[int, ...]) -> RowAxis | None:
        for holds, sizes in ((Holds.LOCAL, site.shape), (Holds.MAPPED, site.maps)):
            if (axis := flow.axis_in(sizes)) is not None:
                first = flow.axis_in(outside)
                run = site.fact.run if first is not None and outside[first] == sizes[axis] else None
                # A mask with several entries for each row is in the array's own order already.
                repeats = sizes[axis] // (self._rows * run) if run and site.parts == 1 else 1
                return RowAxis(holds, axis, repeats, len(site.maps))
        for axis, size in enumerate(site.shape):
            if size == self._gathered_rows:
                return RowAxis(Holds.GATHERED, axis)
        if any(size and size % self._gathered_rows == 0 for size in site.shape):
            return None
        return RowAxis(Holds.LOST if Trait.LOCAL in site.fact.traits else Holds.NONE)


class KnownSites(Sites):
    """For one real trace. Sites are matched by name and shape, and by their order only where those are ambiguous."""

    def __init__(self, sites: list[Site], primes: tuple[int, int]) -> None:
        self._primes = primes
        self._sites: dict[tuple[str, int], dict[tuple[int, ...], list[tuple[int, Site]]]] = {}
        for number, site in enumerate(sites):
            self._sites.setdefault((site.what, len(site.shape)), {}).setdefault(site.shape, []).append((number, site))
        self._seen: Counter[tuple[str, tuple[int, ...]]] = Counter()

    def find(self, x: jax.Array, what: str, count: int, *, is_result: bool = False) -> RowAxis | None:
        by_shape = self._sites.get((what, x.ndim), {})
        alike = sorted(each for shape, sites in by_shape.items() if self._fits(shape, x.shape) for each in sites)
        where = alike[self._seen[what, x.shape] % len(alike)][1].where if alike else None
        self._seen[what, x.shape] += 1
        if where is None:
            return super().find(x, what, count)
        return None if where.holds is Holds.LOCAL and x.shape[where.axis] % (count * where.repeats) else where

    def _fits(self, traced: tuple[int, ...], real: tuple[int, ...]) -> bool:
        return all(
            size == other
            or (size and any(size % prime == 0 and other % (size // prime) == 0 for prime in self._primes))
            for size, other in zip(traced, real, strict=True)
        )
