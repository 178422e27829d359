"""Before each start under `launch --min-machines`, machine 0 counts the launchers that are still there."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Collection

from jaxpar.cluster import _wire
from jaxpar.cluster._environment import Address

_LAST_CALL_SECONDS = 10.0  # Launchers notice a failure together, and then give their ranks five seconds to end.


def call(
    address: Address, token: bytes, expected: Collection[int], least: int, patience: float, again: bool
) -> list[int]:
    """On machine 0: the machines that take part, or that came if they are too few. The others get the same list."""
    listener = _wire.listen(_wire.bind_host(address[0]), address[1])
    return asyncio.run(
        _call(listener, token, set(expected), least, _LAST_CALL_SECONDS if again else patience, patience)
    )


def answer(address: Address, token: bytes, machine: int, patience: float) -> list[int]:
    with _wire.connect(address, token, patience) as connection:
        connection.settimeout(patience + _LAST_CALL_SECONDS)
        connection.sendall(_wire.frame({"machine": machine}))
        return _wire.read(connection)["machines"]


async def _call(
    listener: socket.socket, token: bytes, expected: set[int], least: int, last_call: float, patience: float
) -> list[int]:
    callers: dict[int, tuple[asyncio.StreamReader, asyncio.StreamWriter]] = {}

    async def note(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, EOFError, _wire.WrongToken, asyncio.CancelledError):
            await _wire.admit(reader, writer, token)
            callers[(await _wire.receive(reader))["machine"]] = reader, writer

    server, began = await asyncio.start_server(note, sock=listener), time.monotonic()
    while True:
        await asyncio.sleep(0.1)
        present = {0, *(machine for machine, (reader, _) in callers.items() if not reader.at_eof())}
        waited = time.monotonic() - began
        if present >= expected or waited > (last_call if len(present) >= least else patience):
            break
    server.close()
    for _, writer in callers.values():
        writer.write(_wire.frame({"machines": sorted(present)}))
        writer.close()
    return sorted(present)
