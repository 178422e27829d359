"""A *site* is a place where jaxpar must know an array's rows: a layer's input, a term, a metric or an output.

A `Recorder` notes the sites of an abstract trace, and `KnownSites` answers for the same sites in the real one.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxpar._jaxpr import Crossing, Fact, Flow, Kind, Marker, Trait, frames_of, marked, merged, vouching
from jaxpar.parallel import Holds, Role, RowAxis, Sites, through_vmaps


@dataclass
class Site:
    """What is known of one site.

    Attributes:
        parts: How many entries `mask_rows` had in scope for each row.
        where: How its array holds the rows, or None if the trace doesn't tell.
        maps: The sizes of the `vmap`s that its array goes through, from the outermost.
    """

    what: str
    shape: tuple[int, ...]
    role: Role
    parts: int
    marker: str
    maps: tuple[int, ...] = ()
    fact: Fact = field(default_factory=Fact)
    where: RowAxis | None = None


class Recorder(Sites):
    """Notes the sites of an abstract trace with these numbers of local and gathered rows.

    Attributes:
        results: The arrays that the user's function returned.
        has_inner_counts: Whether `ctx.sum` adds integers inside a scan, a `vmap` or the like.
    """

    is_survey = True

    def __init__(self, rows: int, gathered_rows: int) -> None:
        self.rows, self.gathered_rows = rows, gathered_rows
        self.sites: list[Site] = []
        self.results: list[jax.Array] = []
        self.has_inner_counts = False
        self._norms = itertools.count()

    def find(self, x: jax.Array, what: str, count: int, role: Role = Role.INPUT) -> RowAxis:
        site = Site(what, x.shape, role, count // self.rows or 1, f"site {len(self.sites)}")
        self.sites.append(site)

        def note(maps: tuple[int, ...]) -> None:
            site.maps = max(site.maps, maps, key=len)

        noted = marked(x, site.marker)
        if role is Role.INPUT and what and jnp.issubdtype(x.dtype, jnp.floating):
            noted = _shared_by_rows(noted)
        self.results += [noted] if role is Role.RESULT else []
        through_vmaps(x, note)
        return RowAxis(Holds.UNKNOWN, marked=noted)

    def statistics(self, mean: jax.Array, var: jax.Array) -> tuple[jax.Array, jax.Array]:
        name = f"{Marker.STATISTIC} {next(self._norms)}"
        return marked(mean, f"{name} mean"), marked(var, f"{name} var")

    def vouching(self) -> AbstractContextManager[Any]:
        return vouching()

    def resolve(self, flow: Flow, gathered_flow: Callable[[], Flow]) -> None:
        """Fills in each site's fact and rows, from a flow of the local rows and one of the gathered rows."""
        for site in self.sites:
            site.fact = merged([flow.marked.get(site.marker, (Fact(),))[0]])
            where = self._where(site, flow, gathered_flow) if flow.axis_in([self.rows]) == 0 else self._by_size(site)
            noisy, repeated = Trait.NOISE in site.fact.traits, site.marker in flow.repeated
            site.where = where and replace(where, repeated=repeated, noisy=noisy, maps=len(site.maps))
            if site.role is Role.KEYED and noisy and not repeated and where and where.holds is Holds.MAPPED:
                site.fact = Fact()  # Its key was split by row, and the row's own key is used in its place.
            is_lost = site.role is Role.RESULT and where is not None and where.holds is Holds.LOST
            if site.what and (where is None or is_lost) and not site.fact.crossing:
                kind = Kind.PER_DEVICE if is_lost else Kind.UNEVEN
                site.fact = site.fact._replace(crossing=Crossing(kind, frames_of(flow.paths[site.marker])))

    def _where(self, site: Site, flow: Flow, gathered_flow: Callable[[], Flow]) -> RowAxis | None:
        for holds, sizes in ((Holds.LOCAL, site.shape), (Holds.MAPPED, site.maps)):
            if (axis := flow.axis_in(sizes)) is not None:
                # A mask with several entries for each row is in the array's own order already.
                runs = _runs_of(flow, site.marker, sizes[axis]) if site.parts == 1 else (1,)
                return RowAxis(holds, axis, len(runs)) if len(set(runs)) == 1 else None
        if Trait.LOCAL in site.fact.traits:
            return RowAxis(Holds.LOST)
        for axis, size in enumerate(site.shape if site.fact.combined else ()):
            if size and size % self.gathered_rows == 0:
                entries = size // self.gathered_rows
                runs = _runs_of(gathered_flow(), site.marker, size) if entries > 1 else (1,)
                where = RowAxis(Holds.GATHERED, axis, len(runs), entries=entries // len(runs))
                return where if len(set(runs)) == 1 else None
        return RowAxis(Holds.NONE)

    def _by_size(self, site: Site) -> RowAxis:
        """For a trace with the real rows, whose number may be any other axis's too. With no padding, a wrong axis
        changes only which key draws a dropout's mask."""
        for holds, sizes in ((Holds.MAPPED, site.maps), (Holds.LOCAL, site.shape)):
            if sizes and sizes[0] and sizes[0] % (self.rows * site.parts) == 0:
                return RowAxis(holds)
        return RowAxis(Holds.LOST if Trait.LOCAL in site.fact.traits else Holds.NONE)


@jax.custom_jvp
def _shared_by_rows(x: jax.Array) -> jax.Array:
    """Marks an array that jaxpar adds up over the rows. A gradient that the user takes through it crosses rows."""
    return x


_shared_by_rows.defjvps(lambda change, x, _: change * marked(jnp.ones((), x.dtype), Marker.DIFFERENTIATED))


def _runs_of(flow: Flow, marker: str, size: int) -> tuple[int, ...]:
    fact, shape = flow.marked.get(marker, (Fact(), ()))
    axis = flow.axis_in(shape)
    return fact.runs if fact.runs and axis is not None and shape[axis] == size else (1,)


class KnownSites(Sites):
    """Answers for one real trace. It matches sites by name and shape, and those alike in both by their order."""

    def __init__(self, sites: list[Site], rows: int, gathered_rows: tuple[int, int]) -> None:
        """`rows` is the survey's count. `gathered_rows` has the survey's and the real one."""
        self._sites, self._rows, self._gathered_rows = sites, rows, gathered_rows
        self._by_shape: dict[tuple[str, int], dict[tuple[int, ...], list[Site]]] = {}
        self._seen: Counter[tuple[str, int, tuple[int, ...]]] = Counter()

    def find(self, x: jax.Array, what: str, count: int, role: Role = Role.INPUT) -> RowAxis | None:
        alike = self._alike(what, count).get(x.shape)
        where = alike[self._seen[what, count, x.shape] % len(alike)].where if alike else None
        self._seen[what, count, x.shape] += 1
        return None if where and where.holds is Holds.LOCAL and x.shape[where.axis] % (count * where.repeats) else where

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
