"""A release of JAX or Orbax that has moved a private name gets an error which says so."""

import jax
import numpy as np
import pytest
from jax._src import xla_bridge
from jaxlib import _jax
from orbax.checkpoint._src.serialization import tensorstore_utils

import jaxpar
from jaxpar.cluster import _runtime
from jaxpar.runs import _arrays


def test_a_name_that_jax_has_dropped(monkeypatch):
    monkeypatch.delattr(xla_bridge, "backends_are_initialized")
    with pytest.raises(jaxpar.InputError, match=f"can't work with jax {jax.__version__}.*backends_are_initialized"):
        jaxpar.init()


def test_a_signature_that_jax_has_changed(monkeypatch):
    monkeypatch.setattr(_jax, "make_gloo_tcp_collectives", lambda client: None)
    with pytest.raises(jaxpar.InputError, match=r"can't work with jax .*hostname.*Install jaxpar again"):
        _runtime._bind_cpu_collectives("127.0.0.1")


def test_a_name_that_orbax_has_dropped(monkeypatch, tmp_path):
    monkeypatch.delattr(tensorstore_utils, "build_array_write_spec")
    with pytest.raises(jaxpar.InputError, match="can't work with orbax-checkpoint"):
        _arrays.write(tmp_path, {"w": np.ones(2)})
