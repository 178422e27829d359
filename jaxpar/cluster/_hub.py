"""The meeting point, a thread of rank 0. It passes host values on, and tells everyone when a rank fails.

JAX's own coordinator can't do this job: it aborts the process without saying which rank failed or what it was doing,
and it doesn't notice a rank that lives but has stalled.
"""

import asyncio
import contextlib
import logging
import socket
import threading
import time
from typing import Any

from jaxpar._errors import shorten
from jaxpar.cluster._environment import is_loopback
from jaxpar.cluster._stalls import HEARTBEAT_SECONDS, Beat, Status, Timeouts, Watch, died, exited_early, lost
from jaxpar.cluster._wire import WrongToken, admit, frame, is_unanswered, receive

_log = logging.getLogger("jaxpar")


class Hub:
    """Admits `size` ranks, answers each exchange once all have made their offer, and watches their heartbeats."""

    def __init__(self, listener: socket.socket, size: int, token: bytes, timeouts: Timeouts) -> None:
        self._listener, self._size, self._token, self._timeouts = listener, size, token, timeouts
        self._writers: dict[int, asyncio.StreamWriter] = {}
        self._hellos: dict[int, dict[str, Any]] = {}
        self._watch = Watch(timeouts.stall)
        self._ranks = self._watch.ranks
        self._strangers: set[str] = set()
        self._offers: dict[int, dict[str, Any]] = {}
        self._verdict: dict[str, Any] | None = None
        self._joining = 0.0

    def start(self) -> None:
        threading.Thread(target=lambda: asyncio.run(self._run()), name="jaxpar-hub", daemon=True).start()

    async def _run(self) -> None:
        self._server = await asyncio.start_server(self._serve, sock=self._listener, backlog=self._size + 8)
        self._wake = asyncio.Event()
        while self._verdict is None:
            before = time.monotonic()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), HEARTBEAT_SECONDS)
            # Time in which this process was itself suspended, with the rest of the job, is held against nobody.
            self._inspect(min(time.monotonic() - before, 4 * HEARTBEAT_SECONDS))
        await self._announce(self._verdict)

    def _inspect(self, seconds: float) -> None:
        if len(self._ranks) < self._size:
            self._joining += seconds
            if self._joining > (limit := self._timeouts.start):
                missing = shorten(rank for rank in range(self._size) if rank not in self._ranks)
                hint = "have the same JAXPAR_TOKEN" if self._strangers else "call jaxpar.init()"
                self._fail(f"rank {missing} did not join within {limit:g} s. Does it {hint}?")
        else:
            self._watch.advance(seconds)
            if reason := self._find_lost_machine() or self._watch.find_stall():
                self._fail(reason)
        self._send_all({"type": "beat", "activity": str(self._ranks.get(0, Status()).beat)})

    def _find_lost_machine(self) -> str | None:
        limit = self._timeouts.network
        for rank, writer in self._writers.items():
            status = self._ranks[rank]
            if status.silence > limit and is_unanswered(writer.get_extra_info("socket"), limit):
                return lost(rank, status.silence, str(status.beat))
        return None

    def _fail(self, reason: str) -> None:
        self._end({"type": "abort", "message": f"jaxpar: stopping, because {reason}", "status": 1, "everywhere": True})

    def _end(self, verdict: dict[str, Any]) -> None:
        """The first verdict stands, since later failures are usually its effects."""
        self._verdict = self._verdict or verdict
        self._wake.set()

    async def _announce(self, verdict: dict[str, Any]) -> None:
        """Rank 0 hears last, because its exit takes the hub and JAX's coordinator with it."""
        own = self._writers.pop(0, None)
        self._send_all(verdict)
        for _ in range(100 if verdict["type"] == "abort" else 2):
            if self._writers:
                await asyncio.sleep(0.01)
        if own is not None:
            own.write(frame(verdict))
        await asyncio.Event().wait()  # Ending the loop would close the connections, which reads as rank 0's death.

    def _send_all(self, message: dict[str, Any]) -> None:
        data = frame(message)
        for writer in self._writers.values():
            writer.write(data)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        rank = None
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, ValueError, KeyError, TypeError):
            try:
                await admit(reader, writer, self._token)
            except WrongToken:
                if (stranger := writer.get_extra_info("peername")[0]) not in self._strangers:
                    self._strangers.add(stranger)
                    _log.warning("A process at %s was turned away, since it doesn't have this job's token.", stranger)
                return
            rank = self._seat(await receive(reader), writer)
            while rank is not None:
                self._handle(rank, await receive(reader))
        if rank is not None:
            self._writers.pop(rank, None)
            self._fail(died(rank, str(self._ranks[rank].beat)))

    def _seat(self, hello: dict[str, Any], writer: asyncio.StreamWriter) -> int | None:
        rank = hello["rank"]
        if hello["size"] != self._size or rank not in range(self._size) or rank in self._ranks:
            reason = (
                f"it came as rank {rank} of {hello['size']} to a job of {self._size} with ranks {list(self._ranks)}"
            )
            message = f"jaxpar: this process was turned away, because {reason}. Give each job a port of its own."
            writer.write(frame({"type": "abort", "message": message, "status": 1, "everywhere": True}))
            return None
        ends = {end: writer.get_extra_info(end)[0].removeprefix("::ffff:") for end in ("peername", "sockname")}
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._writers[rank], self._hellos[rank], self._ranks[rank] = writer, hello | ends, Status()
        if len(self._ranks) == self._size:
            self._server.close()
            self._welcome()
        return rank

    def _welcome(self) -> None:
        """Tells each rank the address by which the others reach it, which its host name often isn't."""
        hellos = [self._hellos[rank] for rank in range(self._size)]
        outward = next((hello["sockname"] for hello in hellos if not is_loopback(hello["sockname"])), None)
        members = [
            {**hello["about"], "address": outward if outward and is_loopback(hello["peername"]) else hello["peername"]}
            for hello in hellos
        ]
        self._send_all({"type": "reply", "values": members})

    def _handle(self, rank: int, message: dict[str, Any]) -> None:
        if message["type"] == "beat":
            self._watch.hear(rank, Beat(**message["beat"]))
        elif message["type"] == "abort":
            self._end(message)
        elif message["type"] == "finished":
            self._ranks[rank].finished = True
        else:
            self._offers[rank] = message
        self._settle()

    def _settle(self) -> None:
        if self._offers and len(self._offers) == self._size:
            offers, self._offers = [self._offers[rank] for rank in range(self._size)], {}
            odd = next((rank for rank, offer in enumerate(offers) if offer["name"] != offers[0]["name"]), None)
            if odd is None:
                self._send_all({"type": "reply", "values": [offer["value"] for offer in offers]})
            else:
                self._fail(
                    f"the ranks are out of step: rank 0 is at {offers[0]['name']} and rank {odd} at "
                    f"{offers[odd]['name']}. All ranks must call jaxpar in the same order."
                )
        elif finished := [rank for rank, status in self._ranks.items() if status.finished]:
            if self._offers:
                self._fail(exited_early(finished))
            elif len(finished) == self._size:
                self._end({"type": "reply", "values": None})
