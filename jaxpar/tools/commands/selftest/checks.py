"""The parts of the self-test. Each gives its checks by name; a check returns its status and its figures."""

import dataclasses
import functools
import importlib.metadata
import os
import platform
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxpar
from jaxpar import models
from jaxpar._jaxpr import LEVELS
from jaxpar.backend import CHIPS, memory_of
from jaxpar.tools.commands.selftest import FAILED, MEASURED, NOT_MEASURED, PASSED, Result, workloads
from jaxpar.tools.commands.selftest.workloads import ConvNet, Transformer, Workload

Checks = Iterator[tuple[str, Callable[[], Result]]]

# Of the largest value that is compared. bfloat16 has eight significant bits, and a result is rounded many times.
_FLOAT32_ERROR, _BFLOAT16_ERROR = 1e-4, 0.05
_MEMORY_ERROR = 0.15
_SMALL = Workload(partial(ConvNet, 16, 2, dropout=0.1), (8, 8, 3), batch_size=24)
_SMALL_ROWS, _SMALL_STEPS = 61, 6  # Two epochs, each with a short last batch.
_WIDE = Workload(partial(workloads.mlp, 2048, 16), (64,), batch_size=8192)  # On each device.
_ROUNDS, _BATCHES = 3, 16


def machine() -> Checks:
    def described() -> Result:
        device = jax.devices()[0]
        return {
            "status": MEASURED,
            "device": device.device_kind,
            "count": jax.device_count(),
            "platform": " ".join([device.platform, *device.client.platform_version.split()]),
            "versions": {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax")}
            | {"jaxpar": jaxpar.__version__, "python": platform.python_version()},
            "settings": {name: os.environ[name] for name in ("XLA_FLAGS", "JAXPAR_TUNING") if name in os.environ},
        }

    yield "devices", described


def agreement() -> Checks:
    """Training, evaluation and prediction on all devices, against one CPU device."""
    cpu, data = jax.devices("cpu")[0], _SMALL.data(_SMALL_ROWS)

    def outcome(**options: Any) -> list[np.ndarray]:
        trainer = _SMALL.trainer(matmul_precision="highest", **options)
        before = _weights(trainer)
        trainer.fit(data, steps=_SMALL_STEPS)
        logits = trainer.predict(data, lambda model, batch: model(batch["x"]))
        return [_weights(trainer) - before, np.array(trainer.evaluate(data)["loss"]), logits]

    @functools.cache
    def expected() -> list[np.ndarray]:
        with jax.default_device(cpu):
            return outcome(devices=[cpu])

    def compared(tolerance: float, **options: Any) -> Result:
        if jax.devices() == [cpu]:
            return _not_measured("the only device is the CPU itself; --cpu-devices emulates more")
        return _compared(outcome(**options), expected(), tolerance)

    for strategy in ("sharded", "pmap", "fsdp"):
        yield strategy, partial(compared, _FLOAT32_ERROR, strategy=strategy)
    yield "bfloat16", partial(compared, _BFLOAT16_ERROR, precision="bfloat16")


def attention() -> Checks:
    """cuDNN's kernel in bfloat16 against plain attention in float32: the result and the gradients."""
    rows, length = 2 * jax.device_count(), 128
    queries, keys, values, of_result = np.random.default_rng(0).normal(size=(4, rows, 4, length, 64))
    segments = np.arange(length) // (20 + np.arange(rows)[:, None] % 40)
    padding = (segments < 3)[:, None, None]
    by_rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("rows",)), jax.P("rows"))

    def outcome(way: Callable[..., jax.Array], dtype: Any, mask: Any) -> list[np.ndarray]:
        @jax.jit
        def with_gradients(*arrays: Any) -> list[jax.Array]:
            result, pullback = jax.vjp(lambda *inputs: way(*inputs, arrays[4]), *arrays[:3])
            return [result, *pullback(arrays[3])]

        arrays = [x.astype(jnp.bfloat16).astype(dtype) for x in (queries, keys, values, of_result)]
        return jax.device_get(with_gradients(*jax.device_put([*arrays, mask], by_rows)))

    def compared(mask: Any, causal: bool = False, is_mapped: bool = False) -> Result:
        if not models.has_fused_kernel():
            return _not_measured("fused attention needs an NVIDIA GPU from the A100 on, and jaxpar's tuning")
        fused, plain = (partial(way, causal=causal) for way in (models.fused_attention, models.plain_attention))
        way = jax.vmap(lambda *row: fused(*(x[None] for x in row))[0]) if is_mapped else fused
        with jax.default_matmul_precision("highest"):
            expected = outcome(plain, np.float32, mask)
        return _compared(outcome(way, jnp.bfloat16, mask), expected, _BFLOAT16_ERROR)

    yield "no mask", partial(compared, None)
    yield "causal", partial(compared, None, causal=True)
    yield "padding", partial(compared, padding)
    yield "packed and causal", partial(compared, segments[:, None, :, None] == segments[:, None, None], causal=True)
    yield "under vmap", partial(compared, padding, is_mapped=True)


def resume() -> Checks:
    """A run that is stopped on all devices and continued on one, against one that went on."""
    data = _SMALL.data(_SMALL_ROWS)

    def compared(tolerance: float, first: dict[str, Any], **options: Any) -> Result:
        with tempfile.TemporaryDirectory() as folder:
            whole = _SMALL.trainer(out=f"{folder}/run", matmul_precision="highest", **first, **options)
            whole.fit(data, steps=2)
            before = _weights(whole)
            shutil.copytree(f"{folder}/run", f"{folder}/stopped")
            whole.fit(data, steps=_SMALL_STEPS)
            resumed = _SMALL.trainer(out=f"{folder}/stopped", devices=1, matmul_precision="highest", **options)
            if resumed.step != 2:
                return {"status": FAILED, "reason": f"it continued from step {resumed.step}, not 2"}
            resumed.fit(data, steps=_SMALL_STEPS)
            return _compared([_weights(resumed) - before], [_weights(whole) - before], tolerance)

    yield "from fsdp", partial(compared, _FLOAT32_ERROR, {"strategy": "fsdp"})
    yield "exact, to the bit", partial(compared, 0, {}, exact=jaxpar.Exact(lanes=max(jax.device_count(), 2)))


def memory(choice: str = "") -> Checks:
    """What the compiler says of a step of up to 2 GB, against the most that the first device ever held."""
    options: dict[str, Any] = {"strategy": "fsdp" if choice == "fsdp" else "sharded"}
    options |= {"accumulate": 4} if choice == "accumulate" else {}
    options |= {"remat": True, "remat_level": choice} if choice in LEVELS else {}
    work = dataclasses.replace(_WIDE, batch_size=_WIDE.batch_size * jax.device_count())
    device = jax.devices()[0]

    @functools.cache
    def measured() -> tuple[Any, int]:
        trainer, data = work.trainer(**options), work.data(work.batch_size)
        trainer.fit(data, steps=4)
        peak = _peak_bytes()
        step: Any = trainer.train_step
        return peak, memory_of(step.lower(trainer.state, next(trainer.batches(data))).compile())

    def compared(predict: Callable[[], int]) -> Result:
        if _peak_bytes() is None:
            return _not_measured(f"JAX keeps no count of a {device.platform}'s memory")
        peak = measured()[0]  # First, or the other compilation might raise it.
        try:
            predicted = predict()
        except jaxpar.InputError as error:
            return _not_measured(str(error))
        status = PASSED if abs(predicted / peak - 1) <= _MEMORY_ERROR else FAILED
        return {"status": status, "predicted_bytes": predicted, "peak_bytes": peak, "ratio": predicted / peak}

    def planned() -> int:
        chip = next((name for name, chip in CHIPS.items() if chip.kind == device.device_kind), None)
        if chip is None:
            raise jaxpar.InputError(f"plan doesn't know the {device.device_kind}")
        step = work.build, workloads.optimizer(), workloads.loss, work.data(1)
        hardware = f"{chip}:{jax.device_count()}"
        return jaxpar.plan(*step, batch_size=work.batch_size, hardware=hardware, **options).memory_per_device

    yield "compiled here", partial(compared, lambda: measured()[1])
    yield "plan", partial(compared, planned)


def rates() -> Checks:
    """Examples a second in `fit` and in a bare loop, which take turns. Both start from arrays on the host."""
    count = jax.device_count()
    if jax.default_backend() == "cpu":
        seconds = 0.3
        convolutions = Workload(partial(ConvNet, 16, 2), (16, 16, 3), 8 * count)
        transformer = Workload(partial(Transformer, 32, 1, 2), (16, 8), 8 * count)
    else:
        seconds = 2
        convolutions = Workload(partial(ConvNet, 128, 8), (32, 32, 3), 256 * count, "bfloat16")
        transformer = Workload(partial(Transformer, 768, 4, 12), (512, 8), 32 * count, "bfloat16")
    yield "convolutions", partial(_rates_of, convolutions, seconds)
    yield "transformer", partial(_rates_of, transformer, seconds)


def _rates_of(work: Workload, seconds: float) -> Result:
    data = work.data(_BATCHES * work.batch_size)
    trainer, bare = work.trainer(), workloads.bare_loop(work, data)

    def fit(steps: int) -> float:
        return trainer.fit(data, steps=trainer.step + steps, shuffle=False)[-1]["loss"]

    def timed(loop: Callable[[int], float], steps: int) -> float:
        start = time.perf_counter()
        loop(steps)
        return time.perf_counter() - start

    losses = fit(1), bare(1)  # Both compile here.
    if not np.isclose(*losses, rtol=_BFLOAT16_ERROR):
        return {"status": FAILED, "reason": f"the loops do different work: their first losses are {losses}"}
    steps = _BATCHES * max(1, round(seconds / timed(bare, _BATCHES)))
    rounds = [(timed(fit, steps), timed(bare, steps)) for _ in range(_ROUNDS)]
    ours, theirs = (steps * work.batch_size / statistics.median(times) for times in zip(*rounds, strict=True))
    figures = {"jaxpar_examples_per_s": ours, "bare_examples_per_s": theirs, "ratio": ours / theirs}
    return {"status": MEASURED, **figures, "batch_size": work.batch_size, "precision": work.precision}


def _peak_bytes() -> int | None:
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def _weights(trainer: "jaxpar.Trainer") -> np.ndarray:
    return np.concatenate([np.ravel(weight) for _, weight in sorted(trainer.state.weights.items())]).astype(np.float64)


def _compared(found: list[np.ndarray], expected: list[np.ndarray], tolerance: float) -> Result:
    pairs = [[np.asarray(x, np.float64) for x in pair] for pair in zip(found, expected, strict=True)]
    error = float(np.max([np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in pairs]))
    return {"status": PASSED if error <= tolerance else FAILED, "error": error, "tolerance": tolerance}


def _not_measured(reason: str) -> Result:
    return {"status": NOT_MEASURED, "reason": reason}
