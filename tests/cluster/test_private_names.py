"""A release of JAX or Orbax that has moved a private name gets an error which says so."""

import types

import jax
import pytest
from jax._src import xla_bridge
from jaxlib import _jax
from orbax.checkpoint.experimental.v1._src.saving import execution

import jaxpar
from jaxpar._backend import _runtime
from jaxpar.checkpoint import _arrays


def test_a_name_that_jax_has_dropped(monkeypatch):
    monkeypatch.delattr(xla_bridge, "backends_are_initialized")
    with pytest.raises(jaxpar.InputError, match=f"can't work with jax {jax.__version__}.*backends_are_initialized"):
        jaxpar.init()


def test_a_signature_that_jax_has_changed(monkeypatch):
    monkeypatch.setattr(_jax, "make_gloo_tcp_collectives", lambda client: None)
    with pytest.raises(jaxpar.InputError, match=r"can't work with jax .*hostname.*Install jaxpar again"):
        _runtime._bind_cpu_collectives("127.0.0.1")


def test_a_name_that_orbax_has_dropped(monkeypatch, tmp_path):
    monkeypatch.delattr(execution, "_check_directory_consistency")
    monkeypatch.setattr(jax, "devices", lambda: [types.SimpleNamespace(process_index=host) for host in (0, 1, 1)])
    with pytest.raises(jaxpar.InputError, match="can't work with orbax-checkpoint"):
        _arrays.start_writing(tmp_path, {})
