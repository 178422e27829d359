"""S3 and Google Cloud Storage, through TensorStore, which also reads the arrays there."""

import functools
import logging
import os
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

import tensorstore

from jaxpar._errors import InputError

Result = TypeVar("Result")

SCHEMES = ("s3", "gs")
_PATIENCE_SECONDS = 600
_FIRST_PATIENCE_SECONDS = 30  # A bucket that has never answered is more likely mistyped than down.
_REQUEST_SECONDS = 120
_RETRIES = {"max_retries": 3, "initial_delay": "0.1s", "max_delay": "0.5s"}  # `patiently` does the rest.
_PASSING = ("UNAVAILABLE", "ABORTED", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED")
_log = logging.getLogger("jaxpar")


class BucketError(OSError):
    """The bucket can't be used now, which says nothing about the files in it."""


def bucket_named(scheme: str, name: str) -> "Bucket":
    """With the standard variables of AWS's and Google's own tools."""
    variable = os.environ.get
    if scheme == "s3":
        endpoint = variable("AWS_ENDPOINT_URL_S3") or variable("AWS_ENDPOINT_URL") or variable("AWS_ENDPOINT")
        return _bucket(scheme, name, endpoint, variable("AWS_REGION") or variable("AWS_DEFAULT_REGION"))
    if emulator := variable("STORAGE_EMULATOR_HOST"):
        # With no token, TensorStore would ask a metadata server for one, and send it to the emulator.
        os.environ["TENSORSTORE_GCS_HTTP_URL"] = emulator if "://" in emulator else f"http://{emulator}"
        os.environ["GOOGLE_AUTH_TOKEN_FOR_TESTING"] = "emulator"
    return _bucket(scheme, name, emulator, None)


class Bucket:
    def __init__(self, scheme: str, name: str, endpoint: str | None, region: str | None) -> None:
        self._address, self._endpoint = f"{scheme}://{name}", endpoint
        self._patience: float = _FIRST_PATIENCE_SECONDS
        self._silent_since: float | None = None
        driver = {"s3": "s3", "gs": "gcs"}[scheme]
        spec: dict[str, Any] = {"driver": driver, "bucket": name, "context": {f"{driver}_request_retries": _RETRIES}}
        if scheme == "s3" and endpoint:
            spec |= {"endpoint": endpoint.rstrip("/"), "aws_region": region or "us-east-1"}
            spec["use_conditional_write"] = True  # As on AWS. Else it asks first, in a way that some servers refuse.
        if scheme == "s3" and os.environ.get("AWS_ACCESS_KEY_ID"):  # Else it logs an error for each other source.
            spec["context"]["aws_credentials"] = {"type": "environment"}
        try:
            self.store = tensorstore.KvStore.open(spec).result()
        except ValueError as error:
            raise InputError(f"{self} can't be opened: {_cause(error)}. Check the bucket's name.") from None

    def __str__(self) -> str:
        return self._address

    def read(self, key: str) -> bytes:
        found = self.patiently(lambda: self.store.read(key).result(_REQUEST_SECONDS))
        if found.state != "value":
            raise FileNotFoundError(2, "No such file", f"{self}/{key}")
        return found.value

    def write(self, key: str, content: bytes) -> None:
        self.patiently(lambda: self.store.write(key, content).result(_REQUEST_SECONDS))

    def create(self, key: str, content: bytes) -> None:
        found = self.patiently(lambda: self.store.read(key).result(_REQUEST_SECONDS))
        if found.state == "missing":
            self.patiently(lambda: self._write_if(key, content, found.stamp.generation))

    def write_confirmed(self, key: str, content: bytes, confirm: Callable[[], None]) -> None:
        """Replaces only what was there before `confirm`, so a process that freezes after that undoes nothing newer."""
        while True:
            seen = self.patiently(lambda: self.store.read(key).result(_REQUEST_SECONDS)).stamp.generation
            confirm()
            if self.patiently(functools.partial(self._write_if, key, content, seen)):
                return

    def _write_if(self, key: str, content: bytes, generation: bytes) -> bool:
        return bool(self.store.write(key, content, if_equal=generation).result(_REQUEST_SECONDS).generation)

    def delete(self, key: str) -> None:
        self.patiently(lambda: self.store.write(key, None).result(_REQUEST_SECONDS))

    def keys(self, prefix: str) -> list[str]:
        """By a range, since a store that is narrowed to `prefix` leaves out the key of that very name."""
        wanted = tensorstore.KvStore.KeyRange(prefix, f"{prefix}\U0010ffff")
        return [key.decode() for key in self.patiently(lambda: self.store.list(wanted).result(_REQUEST_SECONDS))]

    def patiently(self, request: Callable[[], Result]) -> Result:
        """Repeats a request for as long as an outage may last."""
        warned = False
        while True:
            began = time.monotonic()
            try:
                result = request()
            except (ValueError, OSError, RuntimeError) as error:
                if not isinstance(error, TimeoutError) and not str(error).startswith(_PASSING):
                    raise self._refusal(error) from None
                warned = warned or self._silent_since is not None
                self._silent_since = self._silent_since or began
                if time.monotonic() - self._silent_since > self._patience:
                    raise BucketError(
                        f"{self._described()} hasn't answered for {self._patience:.0f} s: {_cause(error)}. "
                        "Check the address and the network, and run the same command again."
                    ) from None
                if not warned:
                    _log.warning("%s doesn't answer (%s). Trying for up to %d s.", self, _cause(error), self._patience)
                time.sleep(0.5)
            else:
                self._silent_since, self._patience = None, _PATIENCE_SECONDS
                return result

    def _refusal(self, error: Exception) -> Exception:
        message = (
            f"{self._described()} refused a request: {_cause(error)}. Check that the bucket exists, and that this "
            "host's credentials may list, read, write and delete there."
        )
        return InputError(message) if self._patience == _FIRST_PATIENCE_SECONDS else BucketError(message)

    def _described(self) -> str:
        return f"{self} at {self._endpoint}" if self._endpoint else str(self)


_bucket = functools.cache(Bucket)


def _cause(error: Exception) -> str:
    """Without the lists of TensorStore's source files and of the request's headers."""
    return re.split(r" \[\w[\w -]*=", str(error))[0].strip(" .")[:300] or "no answer in time"
