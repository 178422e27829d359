"""Reading this process's place in a job from the variables that launchers set. Nothing here touches the network."""

import contextlib
import ipaddress
import json
import os
import re
import socket
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from jaxpar._errors import InputError

Environment = Mapping[str, str]
Address = tuple[str, int]

LOOPBACK = "127.0.0.1"
_EPHEMERAL_PORTS = range(32768, 61000)
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # The batch script and salloc's shell have step numbers from here up.


@dataclass(frozen=True)
class _Launcher:
    """The variables of one launcher. Where several are listed, the first that is set counts."""

    name: str
    rank: tuple[str, ...]
    size: tuple[str, ...]
    local_rank: tuple[str, ...] = ()
    local_size: tuple[str, ...] = ()
    meeting_point: Callable[[Environment], tuple[str | None, int] | None] = lambda env: None
    active: Callable[[Environment], bool] = lambda env: True
    token: Callable[[Environment], str] = lambda env: ""


@dataclass(frozen=True)
class Seat:
    """A process's place in a job, as its launcher tells it."""

    launcher: _Launcher
    rank: int
    size: int
    local_rank: int | None
    local_size: int | None

    def coordinator(self, env: Environment) -> Address:
        """Where rank 0 listens. A job on one machine stays on loopback, whatever name the launcher gave."""
        if "JAXPAR_COORDINATOR" in env:
            return parse_address(env["JAXPAR_COORDINATOR"], "JAXPAR_COORDINATOR")
        host, port = self.launcher.meeting_point(env) or (None, 0)
        if port and self.local_size == self.size:
            return LOOPBACK, port
        if address := (host, port) if host else _jax_address(env) or _torchrun_address(env):
            return address
        raise InputError(
            f"{self.launcher.name} started {self.size} processes but doesn't say where they meet. "
            "Set JAXPAR_COORDINATOR=HOST:PORT for all of them, to rank 0's host and a free port."
        )


def job_token(env: Environment) -> bytes:
    """What a process must know to be admitted. It is empty if neither the user nor the launcher gave one."""
    seat = detect(env)
    return os.fsencode(env.get("JAXPAR_TOKEN", "").strip() or (seat.launcher.token(env) if seat else ""))


def parse_address(text: str, source: str) -> Address:
    host, _, port = text.strip().rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise InputError(f"{source} must be HOST:PORT, not {text!r}.")
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"


def first_slurm_host(nodes: str) -> str:
    """`node[001,007-015],host2` gives `node001`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _number(env: Environment, *names: str) -> int | None:
    for name in names:
        if env.get(name):
            if not env[name].strip().isdecimal():
                raise InputError(f"The environment variable {name} must be a whole number, not {env[name]!r}.")
            return int(env[name])
    return None


def _job_port(*job: object) -> int:
    """A port that the processes of one job agree on, above the range that Linux hands out by itself."""
    return 61440 + zlib.crc32(repr(job).encode()) % 4096


def _beside(env: Environment, host: str, port: str) -> Address | None:
    """The launcher's own service holds the port that it names, so jaxpar takes the next."""
    number = _number(env, port)
    return (env[host], number % 65535 + 1) if env.get(host) and number else None


def _torchrun_address(env: Environment) -> Address | None:
    address = _beside(env, "MASTER_ADDR", "MASTER_PORT")
    if address and address[1] in _EPHEMERAL_PORTS and "TORCHELASTIC_RUN_ID" in env:
        # An elastic torchrun lets the system pick its port, and any outgoing connection may hold the next.
        return address[0], _job_port(address[1])
    return address


def _torchrun_token(env: Environment) -> str:
    """torchrun's id for the job, unless that is "none", as it is for every job without `--rdzv-id`."""
    job = env.get("TORCHELASTIC_RUN_ID", "")
    return "" if job == "none" else job


def _jax_address(env: Environment) -> Address | None:
    """The port is meant for JAX's coordinator, which jaxpar starts on another."""
    text = env.get("JAX_COORDINATOR_ADDRESS")
    return parse_address(text, "JAX_COORDINATOR_ADDRESS") if text else None


def _paddle_address(env: Environment) -> Address | None:
    if env.get("PADDLE_TRAINER_ENDPOINTS"):
        return parse_address(env["PADDLE_TRAINER_ENDPOINTS"].split(",")[0], "PADDLE_TRAINER_ENDPOINTS")
    if env.get("PADDLE_MASTER"):
        host, port = parse_address(env["PADDLE_MASTER"], "PADDLE_MASTER")
        return host, port % 65535 + 1
    return None


def _rank_table_address(env: Environment) -> Address | None:
    if not env.get("RANK_TABLE_FILE"):
        return None
    try:
        servers = json.loads(Path(env["RANK_TABLE_FILE"]).read_text(encoding="utf-8-sig"))["server_list"]
        [first] = [server for server in servers if any(int(device["rank_id"]) == 0 for device in server["device"])]
        return LOOPBACK if len(servers) == 1 else first["server_id"], _job_port(servers)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"Rank 0's host can't be read from the rank table {env['RANK_TABLE_FILE']} ({error!r}). "
            "Set JAXPAR_COORDINATOR=HOST:PORT instead."
        ) from None


def _mpi_address(env: Environment) -> tuple[str | None, int]:
    match = re.search(r"tcp://([^,:;]+)", env.get("OMPI_MCA_orte_hnp_uri", ""))
    job = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid")
    return match and match[1], _job_port(job)


def _mpich_address(env: Environment) -> tuple[str | None, int]:
    if _is_slurm_step(env):  # In an allocation, mpiexec starts its helpers with srun.
        return _slurm_address(env)
    # No variable names the job. Its ranks have in common the process at the other end of the socket that they inherit.
    job: object = env.get("PMI_PORT")
    with (
        contextlib.suppress(KeyError, ValueError, OSError, AttributeError),
        socket.fromfd(int(env["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as inherited,
    ):
        job = inherited.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
    return None, _job_port(job)


def _slurm_address(env: Environment) -> Address:
    host = LOOPBACK if env.get("SLURM_STEP_NUM_NODES") == "1" else first_slurm_host(env["SLURM_STEP_NODELIST"])
    return host, _job_port(env.get("SLURM_JOB_ID"), env.get("SLURM_STEP_ID"))


def _is_slurm_step(env: Environment) -> bool:
    """A batch script has a rank and a size too, though it runs once. Only `srun` starts a step."""
    return "SLURM_STEP_NODELIST" in env and (_number(env, "SLURM_STEP_ID") or 0) < _SLURM_SPECIAL_STEPS


# Launchers nest, as torchrun does under SLURM, so the usual inner ones come first.
_LAUNCHERS = (
    _Launcher("python -m jaxpar launch", ("JAXPAR_RANK",), ("JAXPAR_WORLD_SIZE",), ("JAXPAR_LOCAL_RANK",)),
    _Launcher(
        "torchrun",
        ("RANK",),
        ("WORLD_SIZE",),
        ("LOCAL_RANK",),
        ("LOCAL_WORLD_SIZE",),
        _torchrun_address,
        token=_torchrun_token,
    ),
    _Launcher(
        "Paddle",
        ("PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK"),
        ("PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE"),
        ("PADDLE_RANK_IN_NODE", "PADDLE_LOCAL_RANK"),
        ("PADDLE_LOCAL_SIZE",),
        _paddle_address,
    ),
    _Launcher(
        "MindSpore",
        ("MS_NODE_ID", "RANK_ID"),
        ("MS_WORKER_NUM",),
        meeting_point=lambda env: _beside(env, "MS_SCHED_HOST", "MS_SCHED_PORT"),
    ),
    _Launcher("MindSpore", ("RANK_ID",), ("RANK_SIZE",), ("DEVICE_ID",), meeting_point=_rank_table_address),
    _Launcher(
        "Open MPI",
        ("OMPI_COMM_WORLD_RANK",),
        ("OMPI_COMM_WORLD_SIZE",),
        ("OMPI_COMM_WORLD_LOCAL_RANK",),
        ("OMPI_COMM_WORLD_LOCAL_SIZE",),
        _mpi_address,
        token=lambda env: env.get("OMPI_MCA_orte_precondition_transports", ""),  # A random key for each job.
    ),
    _Launcher(
        "MPICH",
        ("PMI_RANK",),
        ("PMI_SIZE",),
        ("MPI_LOCALRANKID", "PMI_LOCAL_RANK"),
        ("MPI_LOCALNRANKS", "PMI_LOCAL_SIZE"),
        _mpich_address,
        active=lambda env: "MPI_LOCALRANKID" in env or not _is_slurm_step(env),  # `srun --mpi=pmi2` sets PMI_RANK too.
    ),
    _Launcher("Kubeflow", ("JAX_PROCESS_ID",), ("JAX_NUM_PROCESSES",), meeting_point=_jax_address),
    _Launcher(
        "SLURM",
        ("SLURM_PROCID",),
        ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
        ("SLURM_LOCALID",),
        meeting_point=_slurm_address,
        active=_is_slurm_step,
    ),
)


def detect(env: Environment) -> Seat | None:
    """This process's place, or None if no launcher started it."""
    for launcher in _LAUNCHERS:
        is_set = all(any(env.get(name) for name in names) for names in (launcher.rank, launcher.size))
        if is_set and launcher.active(env):
            rank, size = _number(env, *launcher.rank) or 0, _number(env, *launcher.size) or 0
            if rank >= size:
                raise InputError(f"{launcher.name}'s variables give rank {rank} of {size}. Ranks count from 0.")
            return Seat(launcher, rank, size, _number(env, *launcher.local_rank), _number(env, *launcher.local_size))
    return None
