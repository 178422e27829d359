"""S3, Google Cloud Storage and HTTP, through obstore."""

import functools
import time
import urllib.parse
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from jaxpar.data._native import SourceError
from jaxpar.data._shards._extra import require

T = TypeVar("T")

_SCHEMES = ("s3", "gs", "http", "https")
_ATTEMPTS = 3  # obstore repeats a failed request itself, but not always one whose answer was cut off.
_RETRIES = {"max_retries": 6, "retry_timeout": timedelta(minutes=2)}
_MOST_BYTES = 16 << 20  # In one request, which has to end within its timeout.


def listed(folder: str) -> list[tuple[str, int, str]]:
    """The URL, size and version of everything below a folder of a bucket."""
    bucket = "/".join(folder.split("/")[:3])
    found = _ask(folder, lambda store, path: store.list(path or None).collect())
    return [(f"{bucket}/{meta['path']}", *_facts(meta)) for meta in found]


def head(url: str) -> tuple[int, str]:
    return _facts(_ask(url, lambda store, path: store.head(path)))


def read(url: str, start: int, stop: int) -> tuple[bytes, int, str]:
    """A range, and the file's size and version."""

    def get(first: int, store: Any, path: str) -> tuple[Any, Any]:
        answer = store.get(path, options={"range": (first, min(first + _MOST_BYTES, stop))})
        return answer.meta, answer.bytes()

    answers = [_ask(url, functools.partial(get, first)) for first in range(start, stop, _MOST_BYTES)]
    return b"".join(data for _, data in answers), *_facts(answers[-1][0])


def _facts(meta: Any) -> tuple[int, str]:
    return meta["size"], (meta["e_tag"] or str(meta["last_modified"])).strip('"')


def _ask(url: str, request: Callable[[Any, str], T]) -> T:
    scheme, _, rest = url.partition("://")
    if scheme not in _SCHEMES:
        raise SourceError(f"Can't read {url}: shards are read from a disk, or from {', '.join(_SCHEMES)} addresses.")
    rest, mark, query = rest.partition("?") if scheme.startswith("http") else (rest, "", "")
    host, _, path = rest.partition("/")
    errors = require("obstore", f"Reading {scheme}:// addresses").exceptions
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            store = _store(f"{scheme}://{host}{mark}{query}")
            return request(store, urllib.parse.unquote(path) if scheme.startswith("http") else path.rstrip("/"))
        except FileNotFoundError:
            raise SourceError(f"{scheme}://{rest} doesn't exist. Check the address.") from None
        except (errors.BaseError, OSError, ValueError) as error:
            cause = str(error).partition("\n")[0].replace(query or "\0", "…")
            if attempt == _ATTEMPTS or "body" not in cause:
                raise SourceError(
                    f"Can't read {scheme}://{rest}. Check the address, the credentials and the network, and that the "
                    f"server answers range requests. The cause: {cause}"
                ) from None
            time.sleep(0.1 * attempt)
    raise AssertionError


@functools.lru_cache(maxsize=64)
def _store(origin: str) -> Any:
    from obstore import store

    options: dict[str, Any] = {"client_options": {"allow_http": True, "timeout": "120s"}, "retry_config": _RETRIES}
    return (store.HTTPStore.from_url if origin.startswith("http") else store.from_url)(origin, **options)
