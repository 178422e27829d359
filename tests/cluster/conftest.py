import contextlib
import os
import subprocess

import pytest

from tests.cluster import program
from tests.cluster.namespaces import require


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The `train` scenario on one device of this process, never stopped."""
    return program.train(tmp_path_factory.mktemp("undisturbed"), devices=1)


@pytest.fixture
def two_hosts():
    """Two network namespaces joined by one cable, at 192.0.2.1 and 192.0.2.2."""
    require()
    names = [f"jaxpar-{os.getpid()}-{number}" for number in range(2)]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    with contextlib.ExitStack() as cleanup:
        for name in names:
            ip(f"netns add {name}")
            cleanup.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, start=1):
            for command in (f"address add 192.0.2.{number}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-n {name} {command}")
        yield names
