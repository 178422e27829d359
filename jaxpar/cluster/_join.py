"""`jaxpar.init`: from a launcher's variables to a running `jax.distributed` job."""

import atexit
import dataclasses
import logging
import os
import sys
import time
from types import TracebackType
from typing import Any

from jaxpar import _activity
from jaxpar._errors import InputError, check_count
from jaxpar._host import keep_freed_memory
from jaxpar.cluster import _compilations, _devices
from jaxpar.cluster._devices import DeviceRequest, GpuClaim
from jaxpar.cluster._environment import LOOPBACK, Address, detect, parse_address
from jaxpar.cluster._group import exchange, membership, require_link
from jaxpar.cluster._hub import Hub
from jaxpar.cluster._link import Link
from jaxpar.cluster._logs import log_to_console
from jaxpar.cluster._stalls import Timeouts, read_timeouts
from jaxpar.cluster._wire import bind_host, listen, token_for, token_from_first_host
from jaxpar.storage import cache_folder

_log = logging.getLogger("jaxpar")


def init(
    cpu_devices: int | None = None,
    *,
    devices: str | None = None,
    timeout: float | None = None,
    cloud_tpu: bool = False,
    compilation_cache: bool = False,
) -> None:
    """Joins the job if a launcher started this process. Call it before making any array; later calls do nothing.

    Args:
        cpu_devices: How many CPU devices this process emulates. The launcher's `--cpu-devices` overrides it.
        devices: "cpu", "gpu", "gpu:0,1" or "tpu"; by default JAXPAR_DEVICES, else what JAX finds. Processes on one host
            that ask for the same GPUs split them.
        timeout: The seconds after which a silent or stalled rank ends the job; by default JAXPAR_TIMEOUT, else 600.
            Joining may take as long, or JAXPAR_START_TIMEOUT.
        cloud_tpu: Lets JAX find the other hosts of a TPU slice by asking the cloud's metadata server.
        compilation_cache: Keeps compiled steps, up to 4 GB, in `compiled` under JAXPAR_CACHE, so that a second start
            is quick. A JAX_COMPILATION_CACHE_DIR of your own is used instead. Several processes keep them only if
            all see that folder.
    """
    if membership.link is not None:
        return
    log_to_console()
    check_count("cpu_devices", cpu_devices, optional=True)
    request = DeviceRequest.parse(devices or os.environ.get("JAXPAR_DEVICES"))
    timeouts = read_timeouts(timeout)
    if os.environ.get("MS_ROLE") == "MS_SCHED":
        _log.info("This is MindSpore's scheduler process. jaxpar needs none, so it ends here.")
        raise SystemExit(0)

    if compilation_cache:
        _compilations.keep_in(cache_folder() / "compiled")
    seat = detect(os.environ)
    if seat and seat.size > 1:
        _devices.require_unstarted()
    _devices.configure(request, int(os.environ.get("JAXPAR_CPU_DEVICES", 0)) or cpu_devices)
    claim = GpuClaim.of(request, os.environ)
    if seat and seat.size > 1:
        address = seat.coordinator(os.environ)
        members = _meet(address, token_for(address[0], os.environ), seat.rank, seat.size, claim, timeouts)
        _start_jax(members, _own_gpus(members, seat.rank, claim, request), timeouts)
    elif cloud_tpu:
        rank, size, coordinator = _devices.join_cloud_tpu(timeouts.stall)
        if size > 1:
            host, port = parse_address(coordinator, "JAX's coordinator address")
            _compilations.leave_out_source_lines()  # The token's broadcast is the job's first program.
            _meet((host, port + 1), token_from_first_host(), rank, size, None, timeouts)
    elif claim and claim.numbers:
        _devices.limit_gpus(claim.numbers)
    if membership.link is not None:
        _compilations.leave_out_source_lines()
        _compilations.count_as_slow_work()
        _compilations.keep_only_if_shared()
        with _activity.waiting_for("the first collective"):
            _devices.connect_cpus()
    _devices.require_platform(request.platform)
    if _devices.is_cpu_only(request):
        keep_freed_memory()


def require_joined() -> None:
    """Refuses a process of a larger job in which `init` hasn't been called."""
    import jax

    if require_link() is None and jax.process_count() > 1:
        raise InputError(
            "JAX runs in several processes, but jaxpar didn't join them. Call jaxpar.init() in place of "
            "jax.distributed.initialize(). On a TPU slice, call jaxpar.init(cloud_tpu=True), or give --cloud-tpu."
        )


def _meet(
    address: Address, token: bytes, rank: int, size: int, claim: GpuClaim | None, timeouts: Timeouts
) -> list[dict[str, Any]]:
    """Joins the hub, which rank 0 starts. Returns each rank's address and the GPUs that it asks for."""
    if rank == 0:
        host = bind_host(address[0])
        Hub(listen(host, address[1]), size, token, timeouts).start()
        address = LOOPBACK if host == "0.0.0.0" else host, address[1]
    link = Link(address, rank, size, token, timeouts)
    members = link.join({"gpus": claim and dataclasses.astuple(claim)})
    membership.link = link
    membership.local_rank = sum(member["address"] == members[rank]["address"] for member in members[:rank])
    _end_job_on_uncaught_error(link)
    owner = os.getpid()
    atexit.register(lambda: link.finish() if os.getpid() == owner else None)
    return members


def _own_gpus(
    members: list[dict[str, Any]], rank: int, claim: GpuClaim | None, request: DeviceRequest
) -> list[int] | None:
    sharers = [other for other, member in enumerate(members) if member == members[rank]]
    gpus = claim.share(sharers.index(rank), len(sharers)) if claim else None
    if gpus == [] and not _devices.is_cpu_only(request):
        raise InputError(
            f"{len(sharers)} processes on this host have fewer than {len(sharers)} GPUs to share. Start fewer, let "
            "them see more, or set JAXPAR_DEVICES=cpu."
        )
    return gpus or None


def _start_jax(members: list[dict[str, Any]], gpus: list[int] | None, timeouts: Timeouts) -> None:
    assert membership.link is not None
    rank = membership.link.rank
    port = 0
    if rank == 0:
        with listen(members[0]["address"], 0) as spare:
            port = spare.getsockname()[1]
    port = exchange("the start of JAX", port)[0]
    with _activity.waiting_for("JAX to start on all ranks", slow=True):
        _devices.join((members[0]["address"], port), rank, len(members), members[rank]["address"], gpus, timeouts.stall)


def _end_job_on_uncaught_error(link: Link) -> None:
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if kind.__name__ == "JaxRuntimeError":
            time.sleep(1.5)  # A broken collective is usually the echo of another rank's failure; let that be told.
        show(kind, error, traceback)
        sys.stderr.flush()
        cause = f"{kind.__name__} while {_activity.during(error)}: {str(error)[:1000]}"
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
        link.abort(f"jaxpar: stopping, because rank {link.rank} raised {cause}", status, everywhere=True)

    sys.excepthook = hook
