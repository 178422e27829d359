"""Connections between processes: who is admitted, and how messages travel. Messages are data only, never pickles.

Both ends first prove that they know the job's token, by signing the other's random challenge. The token itself never
travels, and a recorded proof is of no use on another connection. A job that listens beyond loopback always has a
secret token.
"""

import asyncio
import contextlib
import hmac
import os
import secrets
import socket
import struct
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import msgpack

from jaxpar._errors import InputError
from jaxpar.cluster._environment import LOOPBACK, Address, Environment, is_loopback, job_token

_HEADER = struct.Struct("!I")
_TCP_INFO = struct.Struct("=2xBB52xI")  # Linux's tcpi_retransmits, tcpi_probes and tcpi_last_ack_recv.
_SIGNED_BYTES, _SECRET_BYTES = 32, 16


class WrongToken(Exception):
    """The other end of a connection doesn't know this job's token."""


def frame(message: dict[str, Any]) -> bytes:
    body = msgpack.packb(message, unicode_errors="surrogateescape")
    return _HEADER.pack(len(body)) + body


def read(connection: socket.socket) -> dict[str, Any]:
    [size] = _HEADER.unpack(_read_exactly(connection, _HEADER.size))
    return msgpack.unpackb(_read_exactly(connection, size), unicode_errors="surrogateescape")


async def receive(reader: asyncio.StreamReader) -> dict[str, Any]:
    [size] = _HEADER.unpack(await reader.readexactly(_HEADER.size))
    return msgpack.unpackb(await reader.readexactly(size), unicode_errors="surrogateescape")


def _read_exactly(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionError("the connection was closed")
        rest = rest[count:]
    return data


def bind_host(host: str) -> str:
    """The address that rank 0 listens on. Given a name, which may lead to loopback there, it listens everywhere."""
    if is_loopback(host):
        return LOOPBACK if host == "localhost" else host
    return host if ":" in host or host.replace(".", "").isdecimal() else "0.0.0.0"


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(
            f"Rank 0 can't listen on {host}:{port}: {error.strerror}. "
            "Set JAXPAR_COORDINATOR=HOST:PORT for all ranks, to rank 0's host and a free port."
        ) from None


async def admit(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, token: bytes) -> None:
    """The listening end of `connect`. Nothing from the other end is parsed before it has passed."""
    ours = secrets.token_bytes(_SIGNED_BYTES)
    writer.write(ours)
    theirs, proof = await reader.readexactly(_SIGNED_BYTES), await reader.readexactly(_SIGNED_BYTES)
    if not hmac.compare_digest(proof, _sign(token, b"caller", ours, theirs)):
        writer.write(bytes(_SIGNED_BYTES))
        raise WrongToken
    writer.write(_sign(token, b"listener", ours, theirs))


def connect(address: Address, token: bytes, patience: float) -> socket.socket:
    """Connects to rank 0 and proves the token. It keeps trying, since the other end may not have started yet."""
    deadline, where = time.monotonic() + patience, f"{address[0]}:{address[1]}"
    while True:
        try:
            return _connect_once(address, token, patience)
        except WrongToken:
            raise InputError(
                f"The job at {where} has another token than this process. Give all of a job's processes the same "
                "JAXPAR_TOKEN, as machines that share no home folder need, and each job a port of its own."
            ) from None
        except OSError as error:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"rank 0 did not answer at {where} within {patience:g} s ({error}). "
                    "Check that it has started and that this host can reach that address."
                ) from None
        time.sleep(0.1)


def _connect_once(address: Address, token: bytes, patience: float) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.create_connection(address, timeout=min(patience, 10)))
        if connection.getsockname() == connection.getpeername():
            raise ConnectionError("retrying a free local port connected the socket to itself")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        theirs, ours = bytes(_read_exactly(connection, _SIGNED_BYTES)), secrets.token_bytes(_SIGNED_BYTES)
        connection.sendall(ours + _sign(token, b"caller", theirs, ours))
        if not hmac.compare_digest(_read_exactly(connection, _SIGNED_BYTES), _sign(token, b"listener", theirs, ours)):
            raise WrongToken
        connection.settimeout(None)
        on_failure.pop_all()
    return connection


def _sign(token: bytes, *parts: bytes) -> bytes:
    return hmac.digest(token, b"".join(parts), "sha256")


def is_unanswered(connection: socket.socket, seconds: float) -> bool:
    """Whether the other machine has acknowledged nothing for so long. Its kernel does even if the process is stuck."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, struct.error):
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            retransmits, probes, milliseconds = _TCP_INFO.unpack(info)
            return (retransmits > 0 or probes > 1) and milliseconds > 1000 * seconds
    return False


def token_for(host: str, env: Environment) -> bytes:
    """The token of a job that meets at `host`. With no secret from user or launcher, the home folder's is used."""
    token = job_token(env)
    is_secret = token not in (b"", os.fsencode(env.get("TORCHELASTIC_RUN_ID", "")))  # That only tells jobs apart.
    return token if is_secret or is_loopback(host) else _secret_at_home() + token


def token_from_first_host() -> bytes:
    """A new token for hosts that JAX has joined. It goes through the devices, as anyone may read JAX's coordinator."""
    import numpy as np
    from jax.experimental import multihost_utils

    own = np.frombuffer(secrets.token_bytes(_SECRET_BYTES), np.uint32)
    return np.asarray(multihost_utils.broadcast_one_to_all(own), np.uint32).tobytes()


def _secret_at_home() -> bytes:
    """Machines that share a home folder, as a cluster's usually do, read the same one."""
    file = Path.home() / ".jaxpar" / "token"
    try:
        if not file.exists():
            file.parent.mkdir(mode=0o700, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft, contextlib.suppress(FileExistsError):
                print(secrets.token_hex(_SECRET_BYTES), file=draft, flush=True)
                os.link(draft.name, file)  # Of ranks that start together, one wins, and none sees half a file.
        if (secret := file.read_bytes().strip()) and not file.stat().st_mode & 0o077:
            return secret
        fault = "others may read it" if secret else "it is empty"
    except OSError as error:
        fault = str(error.strerror)
    raise InputError(
        f"A job on several machines needs a secret, and {file} can't serve as one: {fault}. "
        "Set JAXPAR_TOKEN to the same secret on every machine, such as the output of `openssl rand -hex 16`."
    )
