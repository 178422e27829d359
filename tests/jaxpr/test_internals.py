"""Only two places know what is inside JAX and its libraries, and a change there gets an error which says so."""

import contextlib
import re

import jax
import numpy as np
import pytest
from jax._src import xla_bridge
from jaxlib import _jax
from orbax.checkpoint._src.serialization import tensorstore_utils

import jaxpar
from jaxpar import _internals
from tests.conftest import ROOT


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"\._src\b|jaxlib\._[a-z]|\b_raw_value|private_names_of", "jaxpar/_internals.py"),
        (r"jax\.(extend|interpreters)|from jax import .*\b(extend|interpreters)|\.primitive\b", "jaxpar/_jaxpr/"),
    ],
)
def test_one_place_knows_it(pattern, home):
    sources = [path for top in ("jaxpar", "experiments") for path in (ROOT / top).rglob("*.py")]
    users = {path.relative_to(ROOT).as_posix() for path in sources if re.search(pattern, path.read_text())}
    assert any(name.startswith(home) for name in users)
    assert [name for name in users if not name.startswith((home, "jaxpar/_internals.py"))] == []


def test_a_name_that_jax_has_dropped(monkeypatch):
    monkeypatch.delattr(xla_bridge, "backends_are_initialized")
    with pytest.raises(jaxpar.InputError, match=f"can't work with jax {jax.__version__}.*backends_are_initialized"):
        jaxpar.init()


def test_a_signature_that_jax_has_changed(monkeypatch):
    monkeypatch.setattr(_jax, "make_gloo_tcp_collectives", lambda client: None)
    with pytest.raises(jaxpar.InputError, match=r"can't work with jax .*hostname.*Install jaxpar again"):
        _internals.bind_cpu_collectives("127.0.0.1", contextlib.nullcontext)


def test_a_name_that_orbax_has_dropped(monkeypatch, tmp_path):
    monkeypatch.delattr(tensorstore_utils, "build_array_write_spec")
    with pytest.raises(jaxpar.InputError, match="can't work with orbax-checkpoint"):
        _internals.write_with_orbax(tmp_path, {"w": np.ones(2)}, chunk_bytes=2**20, file_bytes=2**20)


def test_a_name_that_flax_has_dropped():
    with pytest.raises(jaxpar.InputError, match="can't work with flax"):
        _internals.overwrite_variable(object(), 1)
