"""The CPU's convolution against XLA's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxpar.backend import _convolution
from tests.toy import assert_close, make_trainer

LAYOUT = jax.lax.conv_dimension_numbers((1,) * 4, (1,) * 4, ("NHWC", "HWIO", "NHWC"))


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=12)
@given(
    pairs(1, 4), pairs(1, 2), st.sampled_from(["SAME", "VALID"]) | st.tuples(pairs(-1, 3), pairs(-1, 3)), pairs(1, 5)
)
@example((3, 4), (2, 1), ((0, 2), (3, -1)), (4, 2))
@example((3, 3), (1, 1), "SAME", (4, 4))
@example((3, 3), (2, 1), "SAME", (1, 5))  # Few inputs and outputs, so the value is a product too.
@example((9, 9), (1, 1), "SAME", (2, 3))  # Larger than the image.
@example((4, 4), (2, 2), "VALID", (2, 3))
def test_values_and_both_modes_of_derivative(size, strides, padding, channels):
    rng = np.random.default_rng(0)
    x, kernel = (rng.normal(size=s).astype(np.float32) for s in ((6, 7, 8, channels[0]), (*size, *channels)))

    def results(convolve):
        def fn(x, kernel):
            return jnp.sin(convolve(x, kernel, strides, padding, dimension_numbers=LAYOUT)).mean()

        return jax.jit(lambda *at: (jax.jvp(fn, at, at), jax.grad(fn, (0, 1))(*at)))(x, kernel)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_convolution, "_CHUNK_ELEMENTS", 1)
        assert_close(results(_convolution.CpuConvolution(2)), results(jax.lax.conv_general_dilated))


@pytest.mark.parametrize("image", [(2, 8), (8, 2), (2, 2)])
def test_a_kernel_that_fits_nowhere_gives_an_empty_result(image):
    arguments = jnp.ones((2, *image, 1)), jnp.ones((5, 5, 1, 8)), (1, 1), "VALID"
    found = _convolution.CpuConvolution(1)(*arguments, dimension_numbers=LAYOUT)

    assert found.shape == jax.lax.conv_general_dilated(*arguments, dimension_numbers=LAYOUT).shape


def test_a_trainer_uses_it_in_chunks_and_nothing_but_one_sum_crosses_devices():
    data = np.random.default_rng(0).normal(size=(16, 32, 32, 32)).astype(np.float32)
    model = nnx.Conv(32, 8, (3, 3), rngs=nnx.Rngs(0))
    trainer = make_trainer(model, loss=lambda model, x: model(x) ** 2, devices=2)
    text = trainer.train_step.lower(trainer.state, next(trainer.batches(data))).compile().as_text()
    trainer.fit(data, steps=1)

    gradient = nnx.grad(lambda model: (model(data) ** 2).mean())(model).kernel[...]
    assert_close(trainer.model.kernel[...], model.kernel[...] - 0.1 * gradient)
    assert trainer.model.conv_general_dilated is jax.lax.conv_general_dilated
    assert " while(" in text and "all-gather" not in text and text.count(" all-reduce(") <= 2
