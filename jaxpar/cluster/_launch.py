"""Starting a program several times on this machine, and leaving nothing behind."""

import asyncio
import contextlib
import ctypes
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from types import FrameType
from typing import IO

from jaxpar._errors import InputError, check_count
from jaxpar.cluster import _wire
from jaxpar.cluster._environment import LOOPBACK, parse_address
from jaxpar.cluster._stalls import RESTARTING_NETWORK_SECONDS, read_timeouts

_GRACE_SECONDS = 5.0
_LAST_CALL_SECONDS = 10.0  # Launchers notice a failure together, and then give their ranks five seconds to end.
_BAD_INPUT = 2
_INTERRUPTED = (128 + signal.SIGINT, 128 + signal.SIGTERM)
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True, kw_only=True)
class Launch:
    """Run a Python program in several processes: python -m jaxpar launch --processes 2 -- train.py ARGS."""

    processes: int
    """How many processes to start on this machine."""
    cpu_devices: int | None = None
    """Run on the CPU, with this many emulated devices in each process."""
    max_restarts: int = 0
    """How often to start the program again after a failure. It continues from its last checkpoint."""
    timeout: float | None = None
    """The seconds after which a silent or stalled rank ends the job (default: JAXPAR_TIMEOUT, else 600)."""
    machines: int = 1
    """How many machines take part. Run this command on each, with the same --processes."""
    machine_rank: int = 0
    """This machine's number, from 0."""
    coordinator: str | None = None
    """HOST:PORT on machine 0, where the processes meet. Needed with several machines."""
    min_processes: int | None = None
    """On one machine: restart without the processes that were killed or frozen, down to this many."""
    min_machines: int | None = None
    """Restart without the machines that are gone, if this many are left. Machine 0 must be one of them."""

    def __post_init__(self) -> None:
        check_count("--processes", self.processes)
        check_count("--cpu-devices", self.cpu_devices, optional=True)
        check_count("--max-restarts", self.max_restarts, 0)
        check_count("--machines", self.machines)
        if self.machine_rank not in range(self.machines):
            raise InputError(f"--machine-rank must be from 0 to {self.machines - 1}, not {self.machine_rank}.")
        if self.coordinator is not None:
            parse_address(self.coordinator, "--coordinator")
        elif self.machines > 1:
            raise InputError("Several machines need --coordinator HOST:PORT, naming machine 0 and a free port.")
        _check_minimum("processes", self.min_processes, self.processes, self.max_restarts)
        _check_minimum("machines", self.min_machines, self.machines, self.max_restarts)
        if self.min_processes is not None and self.machines > 1:
            raise InputError("--min-processes is for one machine. With several, give --min-machines.")

    def environments(self, processes: int, machines: list[int]) -> dict[int, dict[str, str]]:
        """The variables of each of this machine's ranks, for a start with this many processes on these machines."""
        shared = {
            **os.environ,
            "JAXPAR_WORLD_SIZE": str(len(machines) * processes),
            "JAXPAR_COORDINATOR": self.coordinator or f"{LOOPBACK}:{_free_port()}",
            "PYTHONUNBUFFERED": "1",
        }
        if self.cpu_devices is not None:
            count = str(self.cpu_devices)
            shared |= {"JAXPAR_CPU_DEVICES": count, "JAX_NUM_CPU_DEVICES": count, "JAX_PLATFORMS": "cpu"}
        if self.timeout is not None:
            shared["JAXPAR_TIMEOUT"] = str(self.timeout)
        if self.machines == 1:
            shared.setdefault("NCCL_SOCKET_IFNAME", "lo")
            shared.setdefault("JAXPAR_TOKEN", secrets.token_hex(16))
        if self.min_machines is not None:
            shared.setdefault("JAXPAR_NETWORK_TIMEOUT", str(RESTARTING_NETWORK_SECONDS))
        first = machines.index(self.machine_rank) * processes
        return {
            first + local: {**shared, "JAXPAR_RANK": str(first + local), "JAXPAR_LOCAL_RANK": str(local)}
            for local in range(processes)
        }


def _check_minimum(name: str, least: int | None, most: int, restarts: int) -> None:
    if least is not None and not 1 <= least <= most:
        raise InputError(f"--min-{name} must be from 1 to --{name}, which is {most}, not {least}.")
    if least is not None and not restarts:
        raise InputError(f"--min-{name} takes effect at a restart, so give --max-restarts too.")


def launch(options: Launch, arguments: list[str]) -> int:
    """Runs `python ARGUMENTS` on every local rank, and returns the job's exit status."""
    job = _Job(arguments)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup asks to outlive the terminal.
            signal.signal(number, job.forward)
    processes, machines = options.processes, list(range(options.machines))
    # A machine that is preempted has all ranks save and exit, and those of the other machines should then go on.
    final = (0, _BAD_INPUT, 128 + signal.SIGINT) if options.min_machines else (0, _BAD_INPUT, *_INTERRUPTED)
    for restart in range(options.max_restarts + 1):
        if restart:
            _say(f"restarting ({restart} of {options.max_restarts}).")
        if options.min_machines and options.machines > 1 and not (machines := _survivors(options, machines, restart)):
            return 1
        status = job.run(options.environments(processes, machines))
        if status in final or job.signalled or restart == options.max_restarts:
            break
        if (left := max(processes - job.lost, options.min_processes or processes)) < processes:
            _say(f"going on with {left} of {options.processes} processes.")
            processes = left
    return status


def _survivors(options: Launch, machines: list[int], restart: int) -> list[int]:
    """The machines for the next start, or none if it can't take place."""
    assert options.coordinator and options.min_machines
    host, port = parse_address(options.coordinator, "--coordinator")
    address, patience = (host, port % 65535 + 1), read_timeouts(options.timeout).start
    token = _wire.token_for(host, {"JAXPAR_TOKEN": os.environ.get("JAXPAR_TOKEN", "")})
    try:
        if options.machine_rank == 0:
            listener = _wire.listen(_wire.bind_host(host), address[1])
            waits = (_LAST_CALL_SECONDS if restart else patience, patience)
            machines = asyncio.run(_roll_call(listener, token, set(machines), options.min_machines, *waits))
        else:
            with _wire.connect(address, token, patience) as connection:
                connection.settimeout(patience + _LAST_CALL_SECONDS)
                connection.sendall(_wire.frame({"machine": options.machine_rank}))
                machines = _wire.read(connection)["machines"]
    except OSError as error:
        _say(f"giving up, since machine 0 is gone or has gone on without this one: {error}")
        return []
    if len(machines) < options.min_machines:
        _say(f"giving up, since {len(machines)} machine(s) came, and --min-machines is {options.min_machines}.")
        return []
    if len(machines) < options.machines:
        _say(f"going on with {len(machines)} of {options.machines} machines.")
    return machines


async def _roll_call(
    listener: socket.socket, token: bytes, expected: set[int], least: int, last_call: float, patience: float
) -> list[int]:
    """Machine 0 counts the launchers that are still there, and sends each of them the list."""
    callers: dict[int, tuple[asyncio.StreamReader, asyncio.StreamWriter]] = {}

    async def note(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, EOFError, _wire.WrongToken, asyncio.CancelledError):
            await _wire.admit(reader, writer, token)
            callers[(await _wire.receive(reader))["machine"]] = reader, writer

    server, began = await asyncio.start_server(note, sock=listener), time.monotonic()
    while True:
        await asyncio.sleep(0.1)
        present = {0, *(machine for machine, (reader, _) in callers.items() if not reader.at_eof())}
        if present >= expected or time.monotonic() - began > (last_call if len(present) >= least else patience):
            break
    server.close()
    for _, writer in callers.values():
        writer.write(_wire.frame({"machines": sorted(present)}))
        writer.close()
    return sorted(present)


class _Job:
    """This machine's processes, through all their starts."""

    def __init__(self, arguments: list[str]) -> None:
        self._arguments = arguments
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self.signalled = False
        self.lost = 0  # How many ranks of the latest start were killed from outside, or froze.

    def forward(self, number: int, _: FrameType | None) -> None:
        self.signalled = True
        if not self._running:
            raise SystemExit(128 + number)
        for process in list(self._running.values()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGTERM if number == signal.SIGHUP else number)

    def run(self, environments: dict[int, dict[str, str]]) -> int:
        relays = []
        try:
            for rank, environment in environments.items():
                self._running[rank] = subprocess.Popen(
                    [sys.executable, *self._arguments],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    start_new_session=True,  # So that Ctrl-C arrives once, and a rank's own children can be found.
                    preexec_fn=_die_with_parent if sys.platform == "linux" else None,
                )
            for rank, process in self._running.items():
                keep_json = rank == 0 and "--json" in self._arguments
                relays.append(threading.Thread(target=_relay, args=(process.stdout, 1, rank, keep_json), daemon=True))
                relays.append(threading.Thread(target=_relay, args=(process.stderr, 2, rank, False), daemon=True))
            for relay in relays:
                relay.start()
            failures = self._wait()
        finally:
            for rank in list(self._running):
                self._reap(rank)
            for relay in relays:
                relay.join(_GRACE_SECONDS)
        if not failures:
            return 0
        rank, code = failures[0]
        if code != _BAD_INPUT and code not in _INTERRUPTED:
            _say(f"rank {rank} " + (f"was killed by signal {-code}." if code < 0 else f"exited with status {code}."))
        return code if code > 0 else 128 - code

    def _wait(self) -> list[tuple[int, int]]:
        """The ranks that failed and their codes, the likeliest cause first. The rest get a moment to say why."""
        failures: list[tuple[int, int]] = []
        deadline = float("inf")
        while self._running and time.monotonic() < deadline:
            time.sleep(0.02)
            for rank in [rank for rank, process in self._running.items() if process.poll() is not None]:
                if code := self._reap(rank):
                    failures.append((rank, code))
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        self.lost = len(self._running) + sum(code < 0 and code != -signal.SIGABRT for _, code in failures)
        for rank in self._running:
            _say(f"rank {rank} is still there after rank {failures[0][0]} ended; killing it.")
        return sorted(failures, key=lambda failure: failure[1] in (1, -signal.SIGABRT))

    def _reap(self, rank: int) -> int:
        process = self._running.pop(rank)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        return process.wait()


def _die_with_parent() -> None:
    """Covers the one case that the launcher can't clean up after: its own SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


_writing = threading.Lock()


def _relay(source: IO[bytes], descriptor: int, rank: int, keep_json: bool) -> None:
    """With `--json`, rank 0's line of JSON stays bare, so that it can still be piped to a parser."""
    out = sys.stdout.buffer if descriptor == 1 else sys.stderr.buffer
    with source:
        for line in source:
            prefix = b"" if keep_json and line.startswith(b"{") else f"[rank {rank}] ".encode()
            with _writing, contextlib.suppress(OSError):
                out.write(prefix + line.removesuffix(b"\n") + b"\n")
                out.flush()


def _say(message: str) -> None:
    with _writing, contextlib.suppress(OSError):
        print(f"jaxpar launch: {message}", file=sys.stderr, flush=True)


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as spare:
        return spare.getsockname()[1]
