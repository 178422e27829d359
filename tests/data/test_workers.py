"""How a program ends while the loader's threads are still reading."""

import subprocess
import sys
import threading

import pytest

from jaxpar.data._workers import let_reads_end, ordered_map

PROGRAM = """
import itertools, threading, time
import cv2, numpy as np
from jaxpar.data import _workers

image, reading = np.zeros((1000, 1000, 3), np.uint8), threading.Event()

def read(number):
    if number:
        reading.set()
        {slow_read}
        print("read", number, flush=True)

batches = _workers.ordered_map(read, itertools.count(), 1)
next(batches)
reading.wait()
"""


def run(slow_read, ending=""):
    program = PROGRAM.format(slow_read=slow_read) + ending
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)


def test_a_read_inside_a_native_decoder_finishes_and_those_queued_are_dropped():
    done = run("end = time.time() + 1\n        while time.time() < end: cv2.GaussianBlur(image, (9, 9), 2)")

    assert (done.returncode, done.stdout, done.stderr) == (0, "read 1\n", "")


def test_a_blocked_read_does_not_keep_the_process_alive():
    done = run("threading.Event().wait()", "_workers._EXIT_SECONDS = 0.1")

    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.timeout(20)
def test_a_read_that_a_failed_listing_left_behind_holds_up_no_loader():
    begun, released = threading.Event(), threading.Event()

    def read(number):
        if number:
            return list(ordered_map(lambda _: begun.set() or released.wait(), [0], 1))
        begun.wait()
        raise OSError("refused")

    with pytest.raises(OSError, match="refused"):
        list(ordered_map(read, range(2), 2))
    let_reads_end()
    released.set()
