import importlib.util
import os

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("compiler") and not importlib.util.find_spec("jax_cuda13_plugin"):
        (pytest.fail if os.environ.get("JAXPAR_REQUIRE_COMPILER") else pytest.skip)("needs the extra named plan")
