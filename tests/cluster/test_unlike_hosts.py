"""Hosts that differ: in their folders, caches and device counts, or in the order in which JAX numbers them."""

import contextlib
import sys

import jax
import pytest

import jaxpar
from experiments.shared.cli import main
from jaxpar.cluster import _compilations, _devices
from tests.cluster import jobs, program
from tests.toy import assert_close, make_data, make_trainer, weights

SCRIPT = """
import os, sys
import jax, numpy as np
import jaxpar
from tests.toy import make_data, make_trainer, weights

jaxpar.init()
if os.environ.get("MISSES_THE_CACHE"):
    jax.config.update("jax_enable_compilation_cache", False)
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("/cache_hits")))
trainer = make_trainer(devices=None)
trainer.fit(make_data(), steps=3)
np.save(f"{sys.argv[1]}/result-{jaxpar.cluster.rank()}.npy", {"weights": weights(trainer.model), "hits": sum(hits)})
"""


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return program.whole_run(tmp_path_factory.mktemp("alone"), devices=1)


@pytest.mark.slow
@pytest.mark.promise
def test_ranks_train_from_different_folders_and_lines_whether_or_not_they_hit_the_cache(tmp_path):
    scripts = [tmp_path / "here" / "train.py", tmp_path / "elsewhere" / "train.py"]
    for rank, script in enumerate(scripts):
        script.parent.mkdir()
        script.write_text("\n" * rank + SCRIPT)
    expected = make_trainer()
    expected.fit(make_data(), steps=3)

    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled")}
    for second in (cache, cache | {"MISSES_THE_CACHE": "1"}):
        jobs.run_apart(tmp_path, [[script, tmp_path] for script in scripts], [cache, second])
        for rank in (0, 1):
            assert_close(jobs.result(tmp_path, rank)["weights"], weights(expected.model))
    assert jobs.result(tmp_path, 0)["hits"] > 0 == jobs.result(tmp_path, 1)["hits"]


@pytest.mark.slow
def test_hosts_with_unequal_device_counts_and_caches_of_their_own(tmp_path, alone):
    hosts = [{"JAXPAR_CPU_DEVICES": n, "JAX_COMPILATION_CACHE_DIR": str(tmp_path / f"cache-{n}")} for n in "13"]
    outputs = jobs.run_apart(tmp_path, [jobs.arguments("whole_run", tmp_path)] * 2, hosts)

    for rank in (0, 1):
        assert_close(jobs.result(tmp_path, rank), alone)
    assert "no cache that all of them share" in outputs[0]
    assert list(tmp_path.glob("cache-*/*")) == []


def on_a_pod(folder, *command):
    port = jobs.free_port()
    with contextlib.ExitStack() as stack:
        hosts = [
            stack.enter_context(
                jobs.Job(
                    [sys.executable, "-m", "tests.cluster.pod", *map(str, command)],
                    folder / f"output-{host}.txt",
                    {"POD_HOST": str(host), "POD_PORT": str(port)},
                )
            )
            for host in (0, 1)
        ]
        assert [host.finish() for host in hosts] == [0, 0], hosts[0].output + hosts[1].output
        return [host.output for host in hosts]


@pytest.mark.slow
def test_a_pod_numbers_its_hosts_in_two_ways(tmp_path, alone):
    on_a_pod(tmp_path, *jobs.arguments("whole_run", tmp_path)[1:])
    for rank in (0, 1):
        assert_close(jobs.result(tmp_path, rank), alone)


@pytest.mark.slow
def test_the_doctor_asks_for_a_pod(tmp_path):
    first, second = on_a_pod(tmp_path, "jaxpar", "doctor", "--cloud-tpu")
    assert "2 hosts of a Cloud TPU slice" in first and "the sum is right" in first
    assert "versions" not in second


def test_the_experiments_ask_for_a_pod_only_when_told_to(monkeypatch):
    asked = []

    def init(**options):
        asked.append(options["cloud_tpu"])
        raise jaxpar.InputError("That is far enough.")

    monkeypatch.setattr(jaxpar, "init", init)
    for arguments in (["digits"], ["digits", "--cloud-tpu"], ["digits", "check", "--cloud-tpu"]):
        assert main(arguments) == 2
    assert asked == [False, True, True]


def test_asking_for_a_pod_where_there_is_none(monkeypatch):
    def finds_nothing(**_):
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", finds_nothing)
    monkeypatch.setattr(_devices, "require_unstarted", lambda: None)
    with pytest.raises(jaxpar.InputError, match="JAX finds no Cloud TPU slice"):
        jaxpar.init(cloud_tpu=True)


@pytest.mark.parametrize(
    ("locations", "stays"),
    [(["gs://a/b", "gs://a/b"], True), (["gs://a/b", "gs://a/c"], False), (["/cache", None], False)],
)
def test_a_cache_in_a_bucket_is_shared_if_all_name_it(monkeypatch, locations, stays):
    turned_off = []
    monkeypatch.setattr(_compilations, "cache_location", lambda: locations[0])
    monkeypatch.setattr(jax.config, "update", lambda *setting: turned_off.append(setting))
    monkeypatch.setattr(_compilations, "exchange", lambda name, value: locations)
    _compilations.keep_only_if_shared()
    assert bool(turned_off) != stays
