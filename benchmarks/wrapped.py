"""A wrapped PyTorch ResNet-50 and GPT-2 against jaxpar's own and against PyTorch: train steps of SGD on a CPU.

`python -m benchmarks.wrapped` prints their memory and traffic instead, compiled for 8 H100s.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import torch
import transformers
from flax import nnx

import jaxpar
from benchmarks.timing import Comparison, interleave

MOST_ROUNDS = 21
_cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Pair(NamedTuple):
    """One network in both libraries, with a function from each to the logits for `x`."""

    module: torch.nn.Module
    of_module: Callable[[Any, Any], Any]
    native: Callable[[], Any]
    of_native: Callable[[Any, Any], Any]
    x: np.ndarray
    labels: np.ndarray

    def sides(self) -> dict[str, tuple[Any, Callable[..., Any], dict[str, np.ndarray]]]:
        def loss(logits_of: Callable[[Any, Any], Any]) -> Callable[..., Any]:
            return lambda model, batch: _cross_entropy(logits_of(model, batch["x"]).astype("float32"), batch["label"])

        own = np.moveaxis(self.x, 1, -1) if self.x.ndim == 4 else self.x
        return {
            "wrapped": (jaxpar.pytorch.wrap(self.module), loss(self.of_module), {"x": self.x, "label": self.labels}),
            "native": (self.native, loss(self.of_native), {"x": own, "label": self.labels}),
        }


def resnet(rows: int, size: int) -> Pair:
    module = transformers.ResNetForImageClassification(transformers.ResNetConfig.from_dict({"num_labels": 1000}))
    tensors = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    x = np.random.default_rng(0).normal(size=(rows, 3, size, size)).astype(np.float32)
    return Pair(
        module, lambda m, x: m(x).logits, lambda: jaxpar.models.load(tensors), lambda m, x: m(x), x, np.arange(rows)
    )


def gpt2(rows: int, length: int) -> Pair:
    module = transformers.GPT2LMHeadModel(transformers.GPT2Config(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0))
    config, x = (
        jaxpar.models.Gpt2Config(50257, 50256, 1024, 12, 768, 12, 3072),
        np.arange(rows * length).reshape(rows, -1) % 50257,
    )
    return Pair(
        module,
        lambda m, x: m(x, use_cache=False).logits,
        lambda: jaxpar.models.Gpt2(config, nnx.Rngs(0)),
        lambda m, x: m(x),
        x,
        x,
    )


def _compare(name: str, pair: Pair, rounds: int) -> list[Comparison]:
    def in_jaxpar(model: Any, loss: Any, data: Any) -> Callable[[], int]:
        trainer = jaxpar.Trainer(model, optax.sgd(1e-4), loss, batch_size=len(pair.x), quiet=True)
        batch = next(trainer.batches(data))

        def step() -> int:
            trainer.state = jax.block_until_ready(trainer.train_step(trainer.state, batch))[0]
            return len(pair.x)

        return step

    def in_pytorch() -> int:
        logits = pair.of_module(pair.module, torch.tensor(pair.x))
        torch.nn.functional.cross_entropy(logits.flatten(0, -2), torch.tensor(pair.labels).ravel()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return len(pair.x)

    runs = {side: in_jaxpar(*parts) for side, parts in pair.sides().items()} | {"PyTorch": in_pytorch}
    optimizer = torch.optim.SGD(pair.module.parameters(), 1e-4)
    found = interleave(name, runs, rounds=min(rounds, MOST_ROUNDS), target=0.95)
    return [found, found.between("wrapped", "PyTorch", f"{name} against PyTorch", None)]


def run(rounds: int) -> list[Comparison]:
    jaxpar.init(devices="cpu")
    return [*_compare("ResNet-50", resnet(8, 128), rounds), *_compare("GPT-2", gpt2(2, 128), rounds)]


if __name__ == "__main__":
    for title, build in {"ResNet-50": lambda: resnet(512, 224), "GPT-2": lambda: gpt2(16, 1024)}.items():
        for side, (model, loss, data) in build().sides().items():
            options: dict[str, Any] = {"batch_size": len(data["x"]), "precision": "bfloat16", "hardware": "h100:8"}
            plan = jaxpar.plan(model, optax.sgd(1e-4, 0.9), loss, data, **options)
            print(
                f"{title}, {side}: {plan.memory_per_device:,} bytes, {sum(x.sent for x in plan.traffic):,} sent",
                flush=True,
            )
