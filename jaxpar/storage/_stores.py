"""The back ends other than a disk. This is the only module that reads their credentials and endpoints.

obstore is the client for every file in a bucket. TensorStore only reads a checkpoint's arrays, in place, and is given
the same endpoint and credentials.
"""

import atexit
import configparser
import contextlib
import functools
import json
import logging
import os
import re
import shlex
import subprocess
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import tensorstore

from jaxpar._errors import InputError
from jaxpar.storage._requests import Passing, Refused, content_range, http_get, may_pass, retrying
from jaxpar.storage._writing import scratch_folder, write_atomically

Result = TypeVar("Result")

_PATIENCE_SECONDS = 600
_FIRST_PATIENCE_SECONDS = 30  # A server that has never answered is more likely mistyped than down.
_ONE_REQUEST_BYTES = 256 << 20  # Larger files are uploaded in parts, which a kill would leave behind in the bucket.
_TENSORSTORE_PASSING = ("UNAVAILABLE", "ABORTED", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED")
_log = logging.getLogger("jaxpar")
_downloads = contextlib.ExitStack()
atexit.register(_downloads.close)


class BucketError(OSError):
    """The store can't be used now, which says nothing about the files in it."""


class Entry(NamedTuple):
    """A file in a listing.

    Attributes:
        version: Changes whenever the file does. It is an ETag, or the time of the last change.
        origin: On a disk, the file's path with all links resolved.
    """

    name: str
    size: int
    version: str
    origin: str = ""


class Store:
    """A bucket or a server, whose files have keys such as `runs/a/config.json`. A subclass is a back end.

    It implements the six methods from `stat` to `delete`, which several threads may call at once. Each makes one
    attempt, and raises FileNotFoundError for a missing file. `translated` sorts the other errors of its client.
    """

    variables: tuple[str, ...] = ()  # How the names of the environment variables that configure it begin.
    is_read_only = False  # Such a store has only `stat` and `read`.
    advice = "Check that the bucket exists, and that this host's credentials may list, read, write and delete there."

    def __init__(self, scheme: str, name: str) -> None:
        self.name, self.address = name, f"{scheme}://{name}"
        self.endpoint: str | None = None
        self._has_answered = self._has_warned = False
        self._silent_since: float | None = None

    def stat(self, key: str) -> Entry:
        """Returns the file's size and version without reading it."""
        raise NotImplementedError

    def read(self, key: str, span: tuple[int, int] | None = None) -> tuple[bytes, Entry]:
        """Returns the file or a half-open range of it, which may pass its end, and the entry of the whole file."""
        raise NotImplementedError

    def entries(self, prefix: str) -> list[Entry]:
        """All files whose keys start with `prefix`, named by their keys."""
        raise NotImplementedError

    def write(self, key: str, content: bytes | Path, only_if_new: bool = False) -> None:
        """Stores bytes or a local file, in one step. With `only_if_new`, a file that exists is left as it is."""
        raise NotImplementedError

    def copy(self, key: str, target: str) -> None:
        """Replaces `target` in one step. It must fail if `key` is gone, which stops a job that was taken over."""
        raise NotImplementedError

    def delete(self, key: str) -> None:
        """Deletes the file. For a missing one it may raise or do nothing."""
        raise NotImplementedError

    def database(self, prefix: str) -> tensorstore.KvStore:
        """A folder for TensorStore. This downloads it, for the rest of the process; a subclass may read in place."""
        folder = _downloads.enter_context(scratch_folder())
        for entry in self.entries(prefix):
            write_atomically(folder / entry.name.removeprefix(prefix), self.read(entry.name)[0], durable=False)
        return tensorstore.KvStore.open({"driver": "file", "path": f"{folder}/"}).result()

    def translated(self, error: Exception) -> Exception:
        """Turns an error of the store's client into `Passing` or `Refused`, and returns any other as it is."""
        return error

    def patiently(self, request: Callable[[], Result]) -> Result:
        """Repeats a request until it, or the whole store, has been failing for as long as an outage may last."""
        where = f"{self.address} at {self.endpoint}" if self.endpoint else self.address
        failing_since: list[float] = []

        def attempt() -> Result:
            try:
                result = request()
            except (FileNotFoundError, InputError, BucketError):
                raise
            except Exception as error:
                raise self.translated(error) from None
            self._has_answered, self._has_warned, self._silent_since = True, False, None
            return result

        def on_fault(fault: Passing) -> None:
            # The request keeps a clock of its own, since others, such as a lease's renewals, may still get through.
            self._silent_since = self._silent_since or time.monotonic()
            failing_since.append(self._silent_since)
            patience = _PATIENCE_SECONDS if self._has_answered else _FIRST_PATIENCE_SECONDS
            if time.monotonic() + fault.wait - failing_since[0] > patience:
                raise BucketError(
                    f"{where} hasn't answered for {patience:.0f} s: {fault}. "
                    "Check the address and the network, and run the same command again."
                ) from None
            if len(failing_since) == 2 and not self._has_warned:
                self._has_warned = True
                _log.warning("%s doesn't answer (%s). Trying for up to %d s.", self.address, fault, patience)

        try:
            return retrying(attempt, on_fault)
        except Refused as error:
            kind = BucketError if self._has_answered else InputError
            raise kind(f"{where} refused a request: {error}. {self.advice}") from None


class Web(Store):
    """An HTTP server. A key is the rest of a URL exactly as it was given, so that a presigned one stays valid."""

    is_read_only = True
    advice = "Check the address and any credentials in it, and that the server answers range requests."

    def stat(self, key: str) -> Entry:
        return self.read(key, (0, 1))[1]  # A URL that is signed for GET is refused for HEAD.

    def read(self, key: str, span: tuple[int, int] | None = None) -> tuple[bytes, Entry]:
        start, stop = span or (0, 2**62)
        with http_get(f"{self.address}/{key}", f"{start}-{stop - 1}") as answer:
            version = (answer.headers.get("ETag") or answer.headers.get("Last-Modified", "")).strip('"')
            if answer.status_code == 416 or answer.headers.get("Content-Length") == "0":
                return b"", Entry(key, 0, version)
            if not (found := content_range(answer)) or found[0] != start:
                raise Refused("it didn't send the range that was asked for")
            if len(content := answer.raw.read()) != min(stop, found[1]) - start:
                raise Passing("the connection was cut")
            return content, Entry(key, found[1], version)


class Bucket(Store):
    """A store that obstore has a client for."""

    def connect(self, stores: Any, **options: Any) -> Any:
        """Makes the client, from the module `obstore.store` and the options that all its clients take."""
        raise NotImplementedError

    @functools.cached_property
    def _client(self) -> Any:
        from obstore import store

        # Its own few quick retries save a large upload from starting again for the sake of one part.
        retries = {"max_retries": 2, "retry_timeout": timedelta(seconds=10)}
        return self.connect(store, client_options={"allow_http": True, "timeout": "300s"}, retry_config=retries)

    def stat(self, key: str) -> Entry:
        return _entry(self._client.head(key))

    def read(self, key: str, span: tuple[int, int] | None = None) -> tuple[bytes, Entry]:
        answer = self._client.get(key, options={"range": span} if span else {})
        entry = _entry(answer.meta)
        return bytes(answer.bytes()), entry

    def entries(self, prefix: str) -> list[Entry]:
        folder, _, start = prefix.rpartition("/")
        try:
            if not start:
                return [_entry(meta) for meta in self._client.list(folder or None).collect()]
            level = self._client.list_with_delimiter(folder or None)  # obstore takes only whole folders as prefixes.
        except FileNotFoundError:
            raise Refused("there is no such bucket") from None
        below = [
            entry for name in level["common_prefixes"] if name.startswith(prefix) for entry in self.entries(f"{name}/")
        ]
        return [_entry(meta) for meta in level["objects"] if meta["path"].startswith(prefix)] + below

    def write(self, key: str, content: bytes | Path, only_if_new: bool = False) -> None:
        from obstore.exceptions import AlreadyExistsError

        in_parts = (content.stat().st_size if isinstance(content, Path) else len(content)) > _ONE_REQUEST_BYTES
        options = {"use_multipart": in_parts, "chunk_size": _ONE_REQUEST_BYTES // 8, "max_concurrency": 4}
        with contextlib.suppress(*[AlreadyExistsError] * only_if_new):
            self._client.put(key, content, mode="create" if only_if_new else "overwrite", **options)

    def copy(self, key: str, target: str) -> None:
        self._client.copy(key, target)

    def delete(self, key: str) -> None:
        self._client.delete(key)

    def translated(self, error: Exception) -> Exception:
        from obstore.exceptions import BaseError, GenericError

        if not isinstance(error, BaseError | ValueError | OSError | RuntimeError):
            return error
        # Both clients add pages of detail: obstore after a blank line, and TensorStore in square brackets.
        text = " ".join(re.split(r"\n\n| \[\w[\w -]*=", str(error))[0].split())
        if status := re.search(r"status code: (\d{3})", text):
            passes, text = may_pass(int(status[1])) or "RequestTimeout" in text, text[status.start() :]
        else:
            is_cut = isinstance(error, GenericError | OSError) and re.search(r"HTTP error|body", text)
            passes = bool(is_cut) or isinstance(error, TimeoutError) or text.startswith(_TENSORSTORE_PASSING)
        return (Passing if passes else Refused)(text.strip(" .")[:400] or "no answer in time")

    def _in_place(self, driver: str, prefix: str, context: dict[str, Any], **spec: Any) -> tensorstore.KvStore:
        retries = {f"{driver}_request_retries": {"max_retries": 3, "initial_delay": "0.1s", "max_delay": "0.5s"}}
        spec |= {"driver": driver, "bucket": self.name, "path": prefix, "context": retries | context}
        return tensorstore.KvStore.open(spec).result()


def _entry(meta: Any) -> Entry:
    return Entry(meta["path"], meta["size"], (meta["e_tag"] or str(meta["last_modified"])).strip('"'))


class S3(Bucket):
    """Settings come from AWS's variables, then from its profile files. With no keys, the machine's role is used."""

    variables = ("AWS_",)

    def __init__(self, scheme: str, name: str) -> None:
        super().__init__(scheme, name)
        self._profile_name, self._profile = _aws_profile()
        endpoint = _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
        self.endpoint = (endpoint or self._profile.get("endpoint_url", "")).rstrip("/") or None
        self._has_variables = bool(_variable("AWS_ACCESS_KEY_ID"))

    @functools.cached_property
    def _region(self) -> str:
        """AWS tells anyone a bucket's region, which needn't be the user's usual one."""
        import requests

        if not self.endpoint:
            with contextlib.suppress(OSError, KeyError):
                return requests.head(f"https://s3.amazonaws.com/{self.name}", timeout=5).headers["x-amz-bucket-region"]
        return _variable("AWS_REGION", "AWS_DEFAULT_REGION") or self._profile.get("region", "us-east-1")

    def connect(self, stores: Any, **options: Any) -> Any:
        if self.endpoint:
            options["endpoint"] = self.endpoint
        if not self._has_variables and self._profile.keys() & _AWS_CREDENTIALS:
            options["credential_provider"] = self._credentials
        return stores.S3Store(self.name, region=self._region, disable_bulk_delete=True, **options)

    def _credentials(self) -> dict[str, Any]:
        """The profile's keys, or those that its command prints. AWS's own tool gets them for a role or a login."""
        profile = self._profile
        if "aws_access_key_id" in profile and "role_arn" not in profile:
            keys = [profile.get(f"aws_{name}") for name in ("access_key_id", "secret_access_key", "session_token")]
            expiry = None
        else:
            tool = shlex.join(["aws", "configure", "export-credentials", "--profile", self._profile_name])
            command = shlex.split(profile.get("credential_process", tool))
            printed = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            keys = [printed.get(name) for name in ("AccessKeyId", "SecretAccessKey", "SessionToken")]
            expiry = datetime.fromisoformat(printed["Expiration"]) if "Expiration" in printed else None
        return {"access_key_id": keys[0], "secret_access_key": keys[1], "token": keys[2], "expires_at": expiry}

    def database(self, prefix: str) -> tensorstore.KvStore:
        if not self._has_variables and self._profile.keys() & {"sso_session", "sso_start_url"}:
            return super().database(prefix)  # TensorStore can't use a single sign-on.
        source = {"type": "environment" if self._has_variables else "default"}
        if not self._has_variables and self._profile.keys() & _AWS_CREDENTIALS:
            source = {"type": "profile", "profile": self._profile_name}
        server = {"endpoint": self.endpoint, "use_conditional_write": True} if self.endpoint else {}
        return self._in_place("s3", prefix, {"aws_credentials": source}, aws_region=self._region, **server)


_AWS_CREDENTIALS = {"aws_access_key_id", "credential_process", "role_arn", "sso_session", "sso_start_url"}


def _aws_profile() -> tuple[str, dict[str, str]]:
    """The name of the chosen profile, and its settings from both of AWS's files."""
    name, settings = _variable("AWS_PROFILE") or "default", dict[str, str]()
    for variable, file, section in (
        ("AWS_CONFIG_FILE", "~/.aws/config", name if name == "default" else f"profile {name}"),
        ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", name),
    ):
        parser, path = configparser.RawConfigParser(strict=False), Path(_variable(variable) or file).expanduser()
        try:
            parser.read(path, encoding="utf-8-sig")
        except (configparser.Error, UnicodeError):  # The error would quote a line, which may hold a secret.
            raise InputError(f"{path} isn't in the format of AWS's settings. Repair it.") from None
        settings.update(parser.items(section) if parser.has_section(section) else ())
    if not settings and name != "default" and not _variable("AWS_ACCESS_KEY_ID"):
        raise InputError(f"AWS_PROFILE is {name!r}, but AWS's files have no such profile. Correct it, or unset it.")
    return name, settings


class Google(Bucket):
    """Both clients find Google's application default credentials by themselves."""

    variables = ("STORAGE_EMULATOR_",)

    def __init__(self, scheme: str, name: str) -> None:
        super().__init__(scheme, name)
        if emulator := _variable("STORAGE_EMULATOR_HOST"):
            self.endpoint = emulator if "://" in emulator else f"http://{emulator}"

    def connect(self, stores: Any, **options: Any) -> Any:
        if self.endpoint:  # With no token, a client would ask a metadata server for one, and send it to the emulator.
            token = {"token": "emulator", "expires_at": None}
            options |= {"base_url": self.endpoint, "credential_provider": lambda: token}
        return stores.GCSStore(self.name, **options)

    def database(self, prefix: str) -> tensorstore.KvStore:
        if self.endpoint:
            os.environ.update(TENSORSTORE_GCS_HTTP_URL=self.endpoint, GOOGLE_AUTH_TOKEN_FOR_TESTING="emulator")
        return self._in_place("gcs", prefix, {})


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


STORES: dict[str, type[Store]] = {"s3": S3, "gs": Google, "http": Web, "https": Web}


def store_at(scheme: str, name: str) -> Store:
    """A process keeps one store for an address, with its connections, for as long as the settings stay the same."""
    settings = [(key, os.environ[key]) for key in os.environ if key.startswith(STORES[scheme].variables)]
    return _store(scheme, name, os.getpid(), frozenset(settings))


@functools.cache
def _store(scheme: str, name: str, *_: object) -> Store:
    return STORES[scheme](scheme, name)
