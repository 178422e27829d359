"""On a CPU, the forms that `exact=` gives to products and convolutions compute the same as the stock ones."""

import jax
import numpy as np
import pytest

from tests.exact import forms


@pytest.mark.parametrize("seed", range(5))
def test_each_form_and_its_gradients_equal_the_stock_ones(seed):
    fn, inputs = forms.case(seed, dtype=np.complex64 if seed % 5 == 4 else np.float32)
    inputs = [x / 4 for x in inputs]
    for ours, stock in zip(forms.repeatable(fn, *inputs), jax.jit(fn)(*inputs), strict=True):
        np.testing.assert_allclose(ours, stock, atol=1e-4 * max(1, np.abs(stock).max()))
