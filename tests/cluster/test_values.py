"""Host values arrive unchanged, however they are cut into pieces, and large ones in little memory."""

import queue
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxpar
from jaxpar.cluster._link import encode, exchange_in_pieces
from tests.cluster import jobs

ATOMS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
VALUES = st.recursive(
    ATOMS | st.sets(st.tuples(ATOMS), max_size=2),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(ATOMS | st.tuples(ATOMS), inner),
    max_leaves=8,
)


def between_two(values, piece_bytes):
    """What each of two ranks receives."""
    boxes = queue.SimpleQueue(), queue.SimpleQueue()

    def run(rank):
        def exchange(piece):
            boxes[1 - rank].put(piece)
            return [piece, boxes[rank].get(timeout=10)][:: -1 if rank else 1]

        return exchange_in_pieces(values[rank], exchange, piece_bytes)

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(run, (0, 1)))


@settings(max_examples=40)
@given(VALUES, VALUES, st.integers(1, 100))
def test_host_values_cross_unchanged(first, second, piece_bytes):
    assert between_two([first, second], piece_bytes) == [[first, second]] * 2


@pytest.mark.parametrize("piece_bytes", [1, 7, 1000])
def test_arrays_of_any_type_and_layout_cross_as_copies(piece_bytes):
    grid = np.arange(12.0).reshape(3, 4)
    sent = [grid, grid.T, grid[::2, 1], grid[:0], np.array(3), np.array(["é", "ab"]), np.array([1], "datetime64[s]")]
    sent += [jnp.ones((2, 1), jnp.bfloat16), grid.astype(">i2"), np.zeros(0, bool)]
    for arrays, (scalar, path) in between_two([sent, (np.float32(3), Path("é"))], piece_bytes):
        assert (type(scalar), scalar, path) == (np.float32, 3, Path("é"))
        for ours, theirs in zip(arrays, sent, strict=True):
            np.testing.assert_array_equal(ours, np.asarray(theirs), strict=True)
            assert ours.flags.writeable and not np.shares_memory(ours, grid)


def test_objects_do_not_cross():
    with pytest.raises(jaxpar.InputError, match="can't be sent"):
        encode([object()])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_broadcast_of_200_mb_takes_three_copies_at_most(tmp_path):
    first, second = jobs.run("large_broadcast", tmp_path)
    print(first, second)
    assert 1.9 < first["array"] < 2.2 and 1.9 < first["bytes"] < 3.1  # The sender's own counts as one.
    assert 0.9 < second["array"] < 1.2 and 0.9 < second["bytes"] < 2.2
