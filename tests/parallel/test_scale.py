"""Nothing in a step, or in finding it, grows with the devices or the data."""

import json

import pytest

from benchmarks import scale
from tests.experiments.shared.commands import python

ON_MANY_DEVICES = """
import json, jaxpar
from benchmarks.scale import compiled_step
jaxpar.init(cpu_devices=64)
print(json.dumps([compiled_step(devices) for devices in (8, 64)]))
"""


@pytest.mark.slow
def test_a_resnets_step_is_the_same_on_8_and_64_devices():
    done = python("-c", ON_MANY_DEVICES)
    assert done.returncode == 0, done.stderr
    few, many = json.loads(done.stdout)
    del few["compile seconds"], many["compile seconds"]

    assert few == many and few["other collectives"] == 0 and few["rows per host"] == 64
    # One for each of nine batch norms and each direction, one for the row count, and one for all gradients.
    assert few["all-reduces"] <= 2 * 9 + 2
    assert 1 <= few["bytes reduced"] / few["bytes of weights"] < 1.05


def test_100_million_examples_resume_at_once_in_a_few_megabytes():
    found = scale.sampler_start(10**8)
    assert found["seconds"] < 1 and found["peak bytes"] < 10**7
