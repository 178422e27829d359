"""Which GPUs each process of a host opens. These are decisions; no GPU is needed."""

import pytest

import jaxpar
from jaxpar.cluster import _devices
from jaxpar.cluster._devices import DeviceRequest, GpuClaim
from jaxpar.cluster._join import _own_gpus
from tests.cluster import jobs


def seeing(visible, **variables):
    return {"CUDA_VISIBLE_DEVICES": visible, **variables}


def tasks(visible, **variables):
    return [seeing(visible, SLURM_PROCID=str(task), **variables) for task in range(2)]


def opened(devices, environments):
    """None stands for all that a process sees."""
    request = DeviceRequest.parse(devices)
    claims = [GpuClaim.of(request, environment) for environment in environments]
    members = [{"gpus": claim, "address": "one host"} for claim in claims]
    return [_own_gpus(members, rank, claim, request) for rank, claim in enumerate(claims)]


@pytest.mark.parametrize(
    ("devices", "environments", "expected"),
    [
        (None, [{}], [None]),
        ("cpu", [seeing("0,1")] * 2, [None, None]),
        (None, [seeing("")] * 2, [None, None]),
        ("gpu", [{}] * 2, [[0], [1]]),
        ("gpu", [seeing("4,5,6,7")] * 2, [[0, 1], [2, 3]]),
        (None, [seeing("0,1"), seeing("2,3")], [None, None]),
        ("gpu:0,1", [{}], [[0, 1]]),
        ("GPU:2, 3", [{}] * 2, [[2], [3]]),
    ],
)
def test_processes_on_one_host_split_its_gpus(devices, environments, expected):
    assert opened(devices, environments) == expected


@pytest.mark.parametrize(
    ("environments", "expected"),
    [
        (tasks("0", SLURM_GPUS_PER_TASK="1"), [None, None]),
        (tasks("0,1", SLURM_GPUS_PER_TASK="2"), [None, None]),
        (tasks("0,1", SLURM_GPUS_PER_TASK="h100:2"), [None, None]),
        (tasks("0,1", SLURM_TRES_PER_TASK="cpu=8,gres/gpu:h100=2"), [None, None]),
        (tasks("0,1", SLURM_TRES_BIND="gres/gpu:per_task:2"), [None, None]),
        (tasks("0", SLURM_GPU_BIND="single:1"), [None, None]),
        (tasks("0,1"), [[0], [1]]),  # --gpus-per-node
        (tasks("0,1", SLURM_GPUS_PER_TASK="1"), [[0], [1]]),
        (tasks("0,1,2,3", SLURM_GPUS_PER_TASK="2", SLURM_GPU_BIND="none"), [[0, 1], [2, 3]]),
        (sorted(tasks("0,1", SLURM_GPUS_PER_TASK="2") * 2, key=str), [[0], [1], [0], [1]]),  # torchrun in each task
    ],
)
def test_slurm_tasks_keep_the_gpus_that_they_are_bound_to(environments, expected):
    assert opened(None, environments) == expected


@pytest.mark.parametrize("variable", ["FLAGS_selected_gpus", "JAX_LOCAL_DEVICE_IDS"])
def test_the_launchers_choice_holds_unless_the_user_lists_gpus(variable):
    environments = [{variable: "5"}, {variable: "6,7"}]
    assert opened(None, environments) == opened("gpu", environments) == [[5], [6, 7]]
    assert opened("gpu:0,1", environments) == [[0], [1]]
    with pytest.raises(jaxpar.InputError, match=f"{variable} must list GPU numbers"):
        opened(None, [{variable: "all"}])


def test_too_few_gpus_are_refused_unless_jax_will_use_none(monkeypatch):
    monkeypatch.setattr(_devices, "is_cpu_only", lambda request: True)
    assert opened(None, [seeing("3")] * 2) == [None, None]
    monkeypatch.setattr(_devices, "is_cpu_only", lambda request: False)
    with pytest.raises(jaxpar.InputError, match="2 processes on this host have fewer than 2 GPUs"):
        opened(None, [seeing("3")] * 2)


@pytest.mark.slow
def test_jax_is_told_each_ranks_gpus(tmp_path):
    environments = [*tasks("0", SLURM_GPUS_PER_TASK="1"), seeing("0,1,2,3", FLAGS_selected_gpus="3")]
    jobs.run_apart(tmp_path, [jobs.arguments("gpus", tmp_path)] * 3, environments)
    assert [jobs.result(tmp_path, rank) for rank in range(3)] == ["all", "all", "3"]


def test_a_gpu_that_is_not_there_names_the_extra():
    outcome = jobs.run_alone("-c", "import jaxpar; jaxpar.init(devices='gpu:0,1')")
    assert "JAX finds no GPU. Install jaxpar[cuda12]" in outcome.stderr
