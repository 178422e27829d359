import jax
import pytest


@pytest.fixture(scope="package", autouse=True)
def compile_quickly():
    """These models are tiny, and their programs long: nearly all the time would go into optimising them."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
