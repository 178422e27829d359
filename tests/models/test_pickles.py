import os
import pickle

import numpy as np
import pytest

import jaxpar
from jaxpar.models import read_pickle


@pytest.mark.parametrize("protocol", range(6))
def test_reads_arrays_in_every_protocol(tmp_path, protocol):
    value = {
        b"data": np.arange(250, 256, dtype=np.uint8).reshape(2, 3),
        "others": [np.asfortranarray(np.arange(6.0).reshape(2, 3)), np.array([1, 2], ">i4"), np.int64(7), b"", "é"],
    }
    (tmp_path / "a").write_bytes(pickle.dumps(value, protocol))

    np.testing.assert_equal(read_pickle(tmp_path / "a"), value)


def test_reads_an_array_as_python_2_wrote_it(tmp_path):
    (tmp_path / "a").write_bytes(
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x01K\x03\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89U\x03\x00\x80\xfftbs."
    )

    np.testing.assert_equal(read_pickle(tmp_path / "a"), {"data": np.array([[0, 128, 255]], np.uint8)})


def test_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "a").write_bytes(pickle.dumps({"data": MakesAFolder()}))

    with pytest.raises(jaxpar.InputError, match=r"refused.*mkdir"):
        read_pickle(tmp_path / "a")
    assert not (tmp_path / "made").exists()


def test_refuses_arrays_of_objects(tmp_path):
    (tmp_path / "a").write_bytes(pickle.dumps(np.array([1, None])))

    with pytest.raises(jaxpar.InputError, match=r"refused.*object"):
        read_pickle(tmp_path / "a")


@pytest.mark.parametrize("content", [b"", b"<html>", pickle.dumps(np.zeros(99))[:-50]])
def test_a_damaged_file_is_named(tmp_path, content):
    (tmp_path / "batch").write_bytes(content)

    with pytest.raises(jaxpar.InputError, match="batch is damaged"):
        read_pickle(tmp_path / "batch")
