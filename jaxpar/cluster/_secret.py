"""The token that admits a process to a job. A job that listens beyond loopback always has a secret one."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from jaxpar._errors import InputError
from jaxpar.cluster._environment import Environment, is_loopback, job_token

_SECRET_BYTES = 16


def token_for(host: str, env: Environment) -> bytes:
    """For a job that meets at `host`. With no secret from the user or the launcher, it takes the home folder's."""
    token = job_token(env)
    is_secret = token not in (b"", os.fsencode(env.get("TORCHELASTIC_RUN_ID", "")))  # That only tells jobs apart.
    return token if is_secret or is_loopback(host) else _secret_at_home() + token


def token_from_first_host() -> bytes:
    """For hosts that JAX has joined. It travels between the devices, since anyone may read JAX's coordinator."""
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
