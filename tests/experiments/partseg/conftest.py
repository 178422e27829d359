import jax
import pytest


@pytest.fixture
def quick_compiler():
    """Full-size networks on a few points spend their time compiling, not running."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
