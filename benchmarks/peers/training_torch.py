"""The workloads in eager PyTorch on all cores or one GPU: channels-last, fused Adam, and the data in one tensor."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.workload import DISTILBERT, Epoch, Workload

Weights = Mapping[str, np.ndarray]


def epochs(work: Workload, *, on_gpu: bool) -> Epoch:
    precision = os.environ.get("JAX_DEFAULT_MATMUL_PRECISION", "highest")
    torch.set_float32_matmul_precision(precision)
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = precision != "highest", True
    device = "cuda" if on_gpu else "cpu"
    model: Any = _MODELS[work.name](work.weights())
    model.to(device, memory_format=torch.channels_last).train()
    optimizer = torch.optim.Adam(model.parameters(), work.learning_rate, fused=True)
    inputs, labels = torch.tensor(work.data["x"], device=device), torch.tensor(work.data["label"], device=device).long()

    def epoch(shuffle: bool) -> float:
        total = torch.zeros((), device=device)
        for rows in (torch.randperm if shuffle else torch.arange)(len(labels), device=device).split(work.batch_size):
            x = inputs.index_select(0, rows)
            loss = functional.cross_entropy(model(x.permute(0, 3, 1, 2) if x.ndim == 4 else x), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        return total.item() * work.batch_size / len(labels)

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
