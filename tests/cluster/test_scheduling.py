import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxpar._host import patient_threads


def policy_of_a_new_thread():
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(os.sched_getscheduler, 0).result()


@pytest.mark.skipif(
    not hasattr(os, "SCHED_BATCH") or os.sched_getscheduler(0) != os.SCHED_OTHER, reason="needs Linux's usual policy"
)
def test_only_threads_started_inside_are_patient():
    with patient_threads():
        inside = policy_of_a_new_thread()

    assert (inside, policy_of_a_new_thread()) == (os.SCHED_BATCH, os.SCHED_OTHER)
