"""A *site* is a place where jaxpar must know an array's rows: a layer's input, a term, a metric or an output.

A `Recorder` notes the sites of an abstract trace, and `KnownSites` answers for the same sites in the real one.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxpar._tracing._facts import UNEVEN, Fact, Trait
from jaxpar._tracing._flow import PREFIX, ROW_BY_ROW, STATISTIC, Flow
from jaxpar._trees import PyTree
from jaxpar.parallel._row_axis import Holds, RowAxis, Sites, through_vmaps


@dataclass
class Site:
    """
    Attributes:
        is_result: Whether the user's function returned its array.
        parts: How many entries `mask_rows` had in scope for each row.
        where: None if the trace doesn't tell.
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
    is_survey = True

    def __init__(self, rows: int, gathered_rows: int) -> None:
        self.rows, self.gathered_rows = rows, gathered_rows
        self._sites: list[Site] = []
        self._norms = itertools.count()

    def find(self, x: jax.Array, what: str, count: int, *, is_result: bool = False) -> RowAxis:
        site = Site(what, x.shape, is_result, count // self.rows or 1)
        self._sites.append(site)

        def note(maps: tuple[int, ...]) -> None:
            site.maps = max(site.maps, maps, key=len)

        marked = checkpoint_name(x, f"{PREFIX}{len(self._sites) - 1}")
        through_vmaps(x, note)
        return RowAxis(Holds.UNKNOWN, marked=marked)

    def statistics(self, mean: jax.Array, var: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Stands for a batch norm's update of its running statistics."""
        name = f"{STATISTIC} {next(self._norms)}"
        return checkpoint_name(mean, f"{name} mean"), checkpoint_name(var, f"{name} var")

    def row_by_row(self, results: PyTree) -> PyTree:
        return checkpoint_name(results, ROW_BY_ROW)

    def resolved(self, flow: Flow, gathered_flow: Callable[[], Flow]) -> list[Site]:
        """The flows follow the local rows and the gathered ones."""
        for number, site in enumerate(self._sites):
            marker = f"{PREFIX}{number}"
            site.fact = flow.marked.get(marker, (Fact(),))[0]
            where = self._where(site, marker, flow, gathered_flow)
            site.where = where and replace(where, nested=marker in flow.nested, noisy=Trait.NOISE in site.fact.traits)
        return self._sites

    def _where(self, site: Site, marker: str, flow: Flow, gathered_flow: Callable[[], Flow]) -> RowAxis | None:
        traits = site.fact.traits
        for holds, sizes in ((Holds.LOCAL, site.shape), (Holds.MAPPED, site.maps)):
            if (axis := flow.axis_in(sizes)) is not None:
                # A mask with several entries for each row is in the array's own order already.
                run = _run_of(flow, marker, sizes[axis]) if site.parts == 1 else None
                repeats = sizes[axis] // (self.rows * run) if run else 1
                return None if run == UNEVEN else RowAxis(holds, axis, repeats, len(site.maps))
        if Trait.LOCAL in traits:  # Cut at a fixed place, it may hold the rows of the batch size that it was made for.
            return None if Trait.CUT in traits and not site.maps else RowAxis(Holds.LOST)
        for axis, size in enumerate(site.shape if Trait.COMBINED in traits else ()):
            if size and size % self.gathered_rows == 0:
                entries = size // self.gathered_rows
                run = _run_of(gathered_flow(), marker, size) or entries if entries > 1 else 1
                return None if run == UNEVEN else RowAxis(Holds.GATHERED, axis, entries // run, entries=run)
        return RowAxis(Holds.NONE)


def _run_of(flow: Flow, marker: str, size: int) -> int | None:
    fact, shape = flow.marked.get(marker, (Fact(), ()))
    axis = flow.axis_in(shape)
    return fact.run if axis is not None and shape[axis] == size else None


class KnownSites(Sites):
    """For one real trace. Sites are matched by name and shape, and those alike in both by their order.

    Attributes:
        assumed: The sites that the survey couldn't answer for, apart from those with no name.
    """

    def __init__(self, sites: list[Site], rows: int, gathered_rows: tuple[int, int]) -> None:
        """`rows` is the survey's count. `gathered_rows` has the survey's and the real one."""
        self._sites, self._rows, self._gathered_rows = sites, rows, gathered_rows
        self._by_shape: dict[tuple[str, int], dict[tuple[int, ...], list[Site]]] = {}
        self._seen: Counter[tuple[str, int, tuple[int, ...]]] = Counter()
        self.assumed: list[str] = []

    def find(self, x: jax.Array, what: str, count: int, *, is_result: bool = False) -> RowAxis | None:
        alike = self._alike(what, count).get(x.shape)
        where = alike[self._seen[what, count, x.shape] % len(alike)].where if alike else None
        self._seen[what, count, x.shape] += 1
        if where is None:
            self.assumed += [f"{what}, of shape {x.shape},"] if what else []
            return super().find(x, what, count)
        return None if where.holds is Holds.LOCAL and x.shape[where.axis] % (count * where.repeats) else where

    def _alike(self, what: str, count: int) -> dict[tuple[int, ...], list[Site]]:
        """The sites of this name, by the shape that they have when `count` rows are in scope."""
        if (what, count) not in self._by_shape:
            found = self._by_shape.setdefault((what, count), {})
            for site in self._sites:
                if site.what == what and count % site.parts == 0:
                    shape = tuple(self._real_size(size, count // site.parts) for size in site.shape)
                    found.setdefault(shape, []).append(site)
        return self._by_shape[what, count]

    def _real_size(self, size: int, rows: int) -> int:
        factor = 1
        for traced, real in ((self._rows, rows), self._gathered_rows):
            while size and traced != real and size % traced == 0:
                size, factor = size // traced, factor * real
        return size * factor
