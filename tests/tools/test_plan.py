"""What `plan` refuses, and how a compiled step is read."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec

import jaxpar
from jaxpar.backend._compiled import collectives_in, cycles_in
from tests.parallel import models


def plan(hardware):
    return jaxpar.plan(models.plain, optax.sgd(1), models.loss, models.rows(), batch_size=8, hardware=hardware)


@pytest.mark.parametrize(
    ("hardware", "message"),
    [
        ("rtx4090:1", "The chips are a100, "),
        (8, "like 'h100:8'"),
        ("h100:0", "must be 1 to 8"),
        ("h100:12", "whole hosts of 8"),
        ("h100:80000", "up to 16,384"),
        ("v5e:12", "1, 4, 8, 16"),
    ],
)
def test_hardware_that_cannot_be_rented_is_refused(hardware, message):
    with pytest.raises(jaxpar.InputError, match=message):
        plan(hardware)


@pytest.mark.parametrize(("hardware", "extra"), [("h200:16", "plan"), ("v5p:4", "tpu")])
def test_a_missing_compiler_names_its_extra(hardware, extra, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(jaxpar.InputError, match=rf"jaxpar\[{extra}\]"):
        plan(hardware)


def test_collectives_count_each_turn_of_a_loop_and_their_own_group():
    def per_device(x):
        x = jax.lax.scan(lambda x, _: (jnp.sin(jax.lax.psum(x, "inner")), None), x, length=5)[0]
        return jax.lax.all_gather(x, "outer", tiled=True)

    mesh, split = Mesh(np.reshape(jax.devices(), (2, 4)), ("outer", "inner")), PartitionSpec(("outer", "inner"))
    step = jax.jit(jax.shard_map(per_device, mesh=mesh, in_specs=split, out_specs=split, check_vma=False))
    found = collectives_in(step.lower(np.ones((8, 100), "f")).compile().as_text(), 8)

    assert sorted((each.kind, each.size, each.group, each.times, each.sent) for each in found) == [
        ("all-gather", 800, 2, 1, 400),
        ("all-reduce", 400, 4, 5, 5 * 600),
    ]


# In the form that a TPU's compiler prints.
TPU = """
%all-reduce-scatter.1 (x: bf16[64,8]) -> bf16[16,8] {
  %sum = bf16[64,8]{1,0:T(8,128)(2,1)} all-reduce(%x), replica_groups=mesh['a'=2,'b'=4] {'b'}, to_apply=%add
}

%first (x: bf16[16,8]) -> bf16[64,8] {
  %piece = bf16[64,8]{1,0} all-gather(%x), replica_groups=[2,4]<=[8], frontend_attributes={chain_id="0"}
}

%second (x: bf16[16,8]) -> bf16[64,8] {
  %piece.1 = bf16[64,8]{1,0} all-gather(%x), replica_groups=[2,4]<=[8], frontend_attributes={chain_id="0"}
}

%body (x: (s32[])) -> (s32[]) {
  %a = bf16[64,8] fusion(%x), calls=%first, backend_config={"window_config":{"estimated_cycles":"100"}}
  %b = bf16[64,8] fusion(%x), calls=%second, backend_config={"window_config":{"estimated_cycles":"10"}}
  %two = u32[]{:T(128)} constant(2)
  %next = u32[]{:T(128)} add(%turn, %two)
  ROOT %out = (bf16[64,8], u32[]) tuple(%b, %next)
}

%test (x: (s32[])) -> pred[] {
  %limit = u32[]{:T(128)} constant(24)
  %turn = u32[]{:T(128)} get-tuple-element(%x), index=1
  ROOT %less = pred[]{:T(512)} compare(%turn, %limit), direction=LT
}

ENTRY %main (x: bf16[64,8]) -> bf16[16,8] {
  %loop = (s32[]) while(%start), condition=%test, body=%body
  ROOT %c = bf16[16,8] fusion(%x), calls=%all-reduce-scatter.1, backend_config={"estimated_cycles":"1"}
}
"""


def test_a_tpus_fused_collectives_count_once_and_its_cycles_for_each_turn():
    found = [(each.kind, each.size, each.group, each.times) for each in collectives_in(TPU, 8)]

    assert found == [("all-gather", 1024, 4, 12), ("reduce-scatter", 1024, 4, 1)] and cycles_in(TPU) == 12 * 110 + 1
