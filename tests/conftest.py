import importlib.util
import logging
import os
import re
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

import jaxpar
from jaxpar.cluster import log_to_console

# Tiny models spend their time compiling. These flags, which child processes inherit, cut that to a third.
QUICK_COMPILER = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    *(["--xla_cpu_use_fusion_emitters=false"] if jax.__version_info__ < (0, 11) else []),
]
# "gpu", or how many CPU devices to emulate. With fewer than 8, the tests that need more are skipped.
DEVICES = os.environ.get("JAXPAR_TEST_DEVICES", "8")
ON_GPU = DEVICES == "gpu"
if ON_GPU:
    # The tests compare in float32, some of them to the bit, and several processes use the GPUs at once.
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_default_matmul_precision", os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest"))
else:
    os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILER))
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(DEVICES))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent
# Files whose every test is marked `promise`.
PROMISES = ("test_one_result.py", "test_checkpoints.py", "test_stored_formats.py", "test_convolution.py")


def pytest_sessionstart():
    # Set up inside a test, the logger would bypass that test's `caplog`, and `at_level` would undo its level.
    log_to_console()
    if ON_GPU:
        try:
            jaxpar.init(devices="gpu")
        except (jaxpar.InputError, RuntimeError) as error:
            pytest.exit(f"These tests need a GPU. {error}", pytest.ExitCode.USAGE_ERROR)


def pytest_itemcollected(item):
    has_compiler = importlib.util.find_spec("jax_cuda13_plugin") or os.environ.get("JAXPAR_REQUIRE_COMPILER")
    if item.get_closest_marker("compiler") and not has_compiler:
        item.add_marker(pytest.mark.skip("needs the extra named plan"))
    if item.path.name in PROMISES:
        item.add_marker("promise")
    if ON_GPU and item.path.name == "test_convolution.py":
        item.add_marker(pytest.mark.skip("only a CPU uses this convolution"))


@pytest.hookimpl(wrapper=True)
def _skip_if_devices_are_too_few():
    try:
        return (yield)
    except jaxpar.InputError as error:
        if DEVICES != "8" and re.match(r"\d+ devices were asked for", str(error)):
            pytest.skip(f"needs more than {jax.device_count()} device(s)")
        raise


pytest_runtest_setup = pytest_runtest_call = _skip_if_devices_are_too_few


@pytest.fixture(scope="session", autouse=True)
def compile_once(tmp_path_factory):
    """Most of the suite's time is compilation, much of it of the same steps, so workers and children share a cache."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    jax.config.update("jax_compilation_cache_dir", os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder)))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """Keeps downloads and caches out of the home folder, and lets child processes import the checkout."""
    monkeypatch.setenv("JAXPAR_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data samples, for tests marked `external`."""
    folder = Path(os.environ.get("JAXPAR_REAL_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no real data in {folder}")
    return folder


@pytest.fixture
def said():
    """The warnings that jaxpar gives during a test."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("jaxpar")
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)
