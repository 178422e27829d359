"""On a CPU, the forms that `exact=` gives to products and convolutions compute the same, on any number of threads."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from tests.exact import forms


@pytest.mark.parametrize("seed", [pytest.param(n, marks=() if n < 5 else pytest.mark.exhaustive) for n in range(60)])
def test_each_form_and_its_gradients_equal_the_stock_ones(seed):
    fn, inputs = forms.case(seed, large=False, dtype=np.complex64 if seed % 5 == 4 else np.float32)
    inputs = [x / 4 for x in inputs]
    for ours, stock in zip(forms.repeatable(fn, *inputs), jax.jit(fn)(*inputs), strict=True):
        np.testing.assert_allclose(ours, stock, atol=1e-4 * max(1, np.abs(stock).max()))


def checksums(form, cases, threads):
    command = [sys.executable, "-m", "tests.exact.forms", form, str(cases)]
    environment = os.environ | {"PJRT_NPROC": str(threads), "XLA_FLAGS": ""}
    return json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


@pytest.mark.exhaustive
def test_their_bits_do_not_follow_the_number_of_threads_as_the_stock_ones_do():
    assert checksums("repeatable", 45, 1) == checksums("repeatable", 45, 8) == checksums("repeatable", 45, 64)
    assert checksums("stock", 45, 1) != checksums("stock", 45, 64)
