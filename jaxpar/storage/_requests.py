"""Making requests: the loop that repeats a failed one, the HTTP client, and several requests at a time."""

import contextlib
import functools
import itertools
import os
import re
import ssl
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import requests

Item = TypeVar("Item")
Result = TypeVar("Result")

_AT_ONCE = 8
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 600
_SOCKET_SECONDS = 30


class Refused(Exception):
    """A server's answer that asking again wouldn't change."""


class Passing(Exception):
    """A fault that may pass, such as an outage. `wait` is the pause, in seconds, that the server has asked for."""

    def __init__(self, cause: str, wait: float = 0) -> None:
        super().__init__(cause)
        self.wait = wait


def may_pass(status: int) -> bool:
    return status >= 500 or status in (408, 425, 429)


def retrying(request: Callable[[], Result], on_fault: Callable[[Passing], None]) -> Result:
    """Repeats `request` while it raises `Passing`. `on_fault` hears of each such fault, and gives up by raising."""
    failures = itertools.count()
    while True:
        try:
            return request()
        except Passing as fault:
            if fault.wait > _LONGEST_PAUSE_SECONDS:
                raise Refused(f"{fault}. The server asks to wait {fault.wait:.0f} s") from None
            on_fault(fault)
            # Pauses stay short, since the holder of a lease must show soon after an outage that it still lives.
            time.sleep(max(_FIRST_PAUSE_SECONDS * 2 ** min(next(failures), 2), fault.wait))


@contextlib.contextmanager
def http_get(url: str, byte_range: str | None) -> Iterator["requests.Response"]:
    """Gives an answer whose `raw` has the bytes as they are sent. Status 416, a range past the end, is no error.

    A failure, even one while the block reads, is raised as `Passing` or `Refused`.
    """
    import requests
    import urllib3

    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={byte_range}"} if byte_range else {})
    trusted = ssl.get_default_verify_paths().cafile or True  # The system's authorities, which may include a company's.
    try:
        session = _session(os.getpid())
        with session.get(url, headers=headers, stream=True, timeout=_SOCKET_SECONDS, verify=trusted) as answer:
            if answer.status_code >= 400 and answer.status_code != 416:
                cause, wait = f"HTTP {answer.status_code} {answer.reason}", None
                with contextlib.suppress(urllib3.exceptions.InvalidHeader):
                    wait = urllib3.Retry().get_retry_after(answer.raw)
                raise Passing(cause, wait or 0) if may_pass(answer.status_code) else Refused(cause)
            yield answer
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        cause = str(getattr(error.args[0], "reason", error)) if error.args else type(error).__name__
        cause = re.sub(r"\?\S+", "", cause)  # A URL's query may hold a signature.
        raise (Refused if isinstance(error, ValueError) else Passing)(cause) from None


def content_range(answer: "requests.Response") -> tuple[int, int] | None:
    """Where a partial answer starts in the file, and the size of the whole file."""
    span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", answer.headers.get("Content-Range", ""))
    return (int(span[1]), int(span[2])) if span else None


@functools.cache
def _session(pid: int) -> "requests.Session":
    """Each process has its own, since a forked child mustn't use its parent's connections."""
    import requests

    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=64))
    return session


def for_each(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Maps in a few threads, since a bucket is slow to answer and quick to transfer. Nothing starts after a failure."""
    errors: list[Exception] = []

    def unless_failed(item: Item) -> Result:
        if errors:
            raise errors[0]
        try:
            return work(item)
        except Exception as error:
            errors.append(error)
            raise

    with ThreadPoolExecutor(_AT_ONCE, thread_name_prefix="jaxpar-files") as pool:
        return list(pool.map(unless_failed, items))
