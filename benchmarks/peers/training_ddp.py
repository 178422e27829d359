"""The workloads under PyTorch's DistributedDataParallel with synced batch norm: one process for each GPU."""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import weakref
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch import nn

from benchmarks.peers import training_torch
from benchmarks.workload import Epoch


def epochs(job: training_torch.Job, ranks: int, *, on_gpu: bool) -> Epoch:
    """The processes end with this one. PyTorch syncs batch norm only on GPUs."""
    if job.batch_size % ranks:
        raise ValueError(f"DDP can't share a batch of {job.batch_size} among {ranks} GPUs. Set CUDA_VISIBLE_DEVICES.")
    context, folder, pipes = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory(), []
    for rank in range(ranks):
        ours, theirs = context.Pipe()
        arguments = job, rank, ranks, on_gpu, Path(folder.name, "meeting").as_uri(), theirs
        context.Process(target=_serve, args=arguments, daemon=True).start()
        theirs.close()
        pipes.append(ours)

    def epoch(shuffle: bool) -> float:
        for pipe in pipes:
            pipe.send(shuffle)
        return statistics.mean(pipe.recv() for pipe in pipes)

    weakref.finalize(epoch, folder.cleanup)
    return epoch


def _serve(job: training_torch.Job, rank: int, ranks: int, on_gpu: bool, meeting: str, pipe: Connection) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if on_gpu:
        torch.cuda.set_device(rank)
    torch.distributed.init_process_group("nccl" if on_gpu else "gloo", meeting, world_size=ranks, rank=rank)

    def wrap(model: nn.Module) -> nn.Module:
        synced = nn.SyncBatchNorm.convert_sync_batchnorm(model) if on_gpu else model
        return nn.parallel.DistributedDataParallel(synced, gradient_as_bucket_view=True)

    epoch = training_torch.epochs(job, f"cuda:{rank}" if on_gpu else "cpu", rank=rank, ranks=ranks, wrap=wrap)
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(epoch(pipe.recv()))
