"""Whole epochs of `Trainer.fit`, shuffling and loading included, against a hand-written loop, PyTorch and Keras."""

import itertools
from collections.abc import Callable, Sequence

import jax
import optax

import jaxpar
from benchmarks.peers import by_hand
from benchmarks.timing import Comparison, cores, interleave
from benchmarks.workload import Epoch, Workload

_MOST_CPU_DEVICES = 8


def device_counts() -> list[int]:
    """Starts JAX. One device, and all: on a CPU, one for each core."""
    jaxpar.init(cpu_devices=min(1 << len(cores()).bit_length() - 1, _MOST_CPU_DEVICES))
    return sorted({1, jax.device_count()})


def trainer_for(work: Workload, devices: int | None, exact: jaxpar.Exact | None = None) -> jaxpar.Trainer:
    optimizer = optax.adam(work.learning_rate)
    return jaxpar.Trainer(
        work.model,
        optimizer,
        work.loss,
        batch_size=work.batch_size,
        devices=devices,
        precision=work.precision,
        exact=exact,
        quiet=True,
    )


def _with_jaxpar(work: Workload, devices: int) -> Epoch:
    trainer = trainer_for(work, devices)
    return lambda shuffle: trainer.fit(work.data, epochs=trainer.epoch + 1, shuffle=shuffle)[-1]["loss"]


def compare(
    work: Workload, counts: Sequence[int], rounds: int, *, over_hand: float, over_peers: float
) -> list[Comparison]:
    """Against the peers, each framework runs on the device count at which it is fastest."""
    from benchmarks.peers import training_ddp, training_keras, training_torch

    makers = {"jaxpar": _with_jaxpar, "hand-written": by_hand.epochs, "Keras": training_keras.epochs}
    names = {(kind, count): f"{kind}, {count} device(s)" for kind in makers for count in counts}
    epochs = {name: makers[kind](work, count) for (kind, count), name in names.items()}
    on_gpu, job, torch_names = jax.default_backend() == "gpu", training_torch.Job.of(work), ["PyTorch"]
    epochs["PyTorch"] = training_torch.epochs(job, "cuda" if on_gpu else "cpu")
    if on_gpu and max(counts) > 1:
        torch_names.append("PyTorch DDP")
        epochs["PyTorch DDP"] = training_ddp.epochs(job, max(counts), on_gpu=True)
    losses: dict[str, float] = {}

    def timed(name: str) -> Callable[[], int]:
        shuffles = itertools.chain([False], itertools.repeat(True))  # The first epoch has one order everywhere.

        def run() -> int:
            losses.setdefault(name, epochs[name](next(shuffles)))
            return len(work.data["label"])

        return run

    every = interleave(work.name, {name: timed(name) for name in epochs}, rounds=rounds)
    if not all(abs(loss / losses["PyTorch"] - 1) <= work.loss_tolerance for loss in losses.values()):
        raise RuntimeError(f"The contenders don't reach the same loss, so their rates can't be compared: {losses}")
    print(f"{work.name}: the first epoch's loss is {min(losses.values()):.4f} to {max(losses.values()):.4f} for all")

    ours, keras = (every.fastest(names[kind, count] for count in counts) for kind in ("jaxpar", "Keras"))
    pairs = [(names["jaxpar", count], names["hand-written", count], over_hand) for count in counts]
    pairs += [(ours, every.fastest(torch_names), over_peers), (ours, keras, over_peers)]
    return [every.between(one, other, f"{work.name}, against {other}", target) for one, other, target in pairs]
