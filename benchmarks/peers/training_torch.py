"""The workloads in eager PyTorch on all cores or one GPU: channels-last, fused Adam, and the data in one tensor."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.workload import DISTILBERT, Epoch, Workload

Weights = Mapping[str, np.ndarray]


class Job(NamedTuple):
    """A workload without its Flax model, so that it can be sent to another process."""

    name: str
    weights: Weights
    data: dict[str, np.ndarray]
    batch_size: int
    learning_rate: float
    precision: str

    @classmethod
    def of(cls, work: Workload) -> "Job":
        return cls(work.name, work.weights(), work.data, work.batch_size, work.learning_rate, work.precision)


def epochs(
    job: Job, device: str, *, rank: int = 0, ranks: int = 1, wrap: Callable[[nn.Module], nn.Module] | None = None
) -> Epoch:
    """Of each batch, this process takes share `rank` of `ranks`, and the loss is that of its shares."""
    matmul_precision = os.environ.get("JAX_DEFAULT_MATMUL_PRECISION", "highest")
    torch.set_float32_matmul_precision(matmul_precision)
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = matmul_precision != "highest", True
    model: Any = _MODELS[job.name](job.weights)
    model.to(device, memory_format=torch.channels_last).train()
    model = wrap(model) if wrap else model
    optimizer = torch.optim.Adam(model.parameters(), job.learning_rate, fused=True)
    inputs, labels = torch.tensor(job.data["x"], device=device), torch.tensor(job.data["label"], device=device).long()
    shuffler = torch.Generator().manual_seed(0)  # One order on all ranks.
    autocast = torch.autocast(inputs.device.type, torch.bfloat16) if job.precision == "bfloat16" else nullcontext()

    def epoch(shuffle: bool) -> float:
        total = torch.zeros((), device=device)
        order = torch.randperm(len(labels), generator=shuffler) if shuffle else torch.arange(len(labels))
        for rows in order.to(device).view(-1, ranks, job.batch_size // ranks)[:, rank]:
            x = inputs.index_select(0, rows)
            with autocast:
                loss = functional.cross_entropy(model(x.permute(0, 3, 1, 2) if x.ndim == 4 else x), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        return total.item() * job.batch_size / len(labels)

    return epoch


class _Call(nn.Module):
    """A function of some layers and an input, as a module."""

    def __init__(self, fn: Callable[..., torch.Tensor], *layers: nn.Module) -> None:
        super().__init__()
        self.fn, self.layers = fn, nn.ModuleList(layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.fn(*self.layers, x)


def _linear(weights: Weights, name: str) -> nn.Module:
    layer = nn.Linear(*weights[f"{name}/kernel"].shape)
    layer.load_state_dict(
        {"weight": torch.tensor(weights[f"{name}/kernel"].T), "bias": torch.tensor(weights[f"{name}/bias"])}
    )
    return layer


def _conv_norm(kernel: np.ndarray, stride: int, padding: int) -> nn.Module:
    size, _, inputs, outputs = kernel.shape
    conv = nn.Conv2d(inputs, outputs, size, stride, padding, bias=False)
    conv.load_state_dict({"weight": torch.tensor(kernel.transpose(3, 2, 0, 1))})
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def _mlp(weights: Weights) -> nn.Module:
    return nn.Sequential(_linear(weights, "layers/0"), nn.ReLU(inplace=True), _linear(weights, "layers/2"))


def _digits(weights: Weights) -> nn.Module:
    return nn.Sequential(
        _conv_norm(weights["conv1/kernel"], 1, 1),
        nn.ReLU(inplace=True),
        nn.ZeroPad2d((0, 1, 0, 1)),
        _conv_norm(weights["conv2/kernel"], 2, 0),
        nn.ReLU(inplace=True),
        _Call(lambda x: x.permute(0, 2, 3, 1).flatten(1)),
        nn.Dropout(0.2),
        _linear(weights, "head"),
    )


def _resnet(weights: Weights) -> nn.Module:
    def conv_norm(name: str, stride: int) -> nn.Module:
        kernel = weights[f"{name}/conv/kernel"]
        return _conv_norm(kernel, stride, len(kernel) // 2)

    def block(name: str) -> nn.Module:
        shrinks = f"{name}/shortcut/conv/kernel" in weights
        first, second = conv_norm(f"{name}/first", 1 + shrinks), conv_norm(f"{name}/second", 1)
        shortcut = conv_norm(f"{name}/shortcut", 2) if shrinks else nn.Identity()
        body = nn.Sequential(first, nn.ReLU(inplace=True), second)
        return _Call(lambda body, shortcut, x: body(x).add_(shortcut(x)).relu_(), body, shortcut)

    blocks = (block(f"blocks/{number}") for number in range(sum("first/conv" in name for name in weights)))
    pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(conv_norm("stem", 1), nn.ReLU(inplace=True), *blocks, *pool, _linear(weights, "head"))


def _distilbert(_: Weights) -> nn.Module:
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(DISTILBERT, dtype=torch.float32)
    return _Call(lambda model, ids: model(ids).logits, model)


_MODELS = {"mlp": _mlp, "digits": _digits, "resnet": _resnet, "distilbert": _distilbert}
