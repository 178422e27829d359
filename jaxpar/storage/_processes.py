"""Whether the process that left something behind has ended."""

import functools
import hashlib
import os
import uuid
from pathlib import Path


@functools.cache
def this_machine() -> str:
    """Equal in processes that see one another's ids. Where the system doesn't tell, it equals no other's."""
    try:
        facts = Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/pid").readlink())
    except OSError:
        return uuid.uuid4().hex
    return hashlib.sha256(facts.encode()).hexdigest()[:16]


def has_ended(pid: int) -> bool:
    """Of a process on `this_machine`. One that its parent hasn't collected yet has ended too."""
    if pid == os.getpid():
        return False
    try:
        os.kill(pid, 0)
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError as error:
        return isinstance(error, ProcessLookupError)
