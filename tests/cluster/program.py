"""The user's program in the multi-process tests: `python -m tests.cluster.program SCENARIO JSON_OPTIONS`."""

import json
import os
import re
import resource
import signal
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
import psutil

import jaxpar
from jaxpar import cluster
from jaxpar._host import release_freed_memory
from jaxpar.cluster._compilations import cache_location
from tests.toy import Net, as_list, jitter, logits_of, loss, make_data, make_trainer, weights

MOMENTUM = optax.sgd(0.1, momentum=0.9)


class Watched:
    """Data that notes what is read, and calls `hook(index)` first."""

    def __init__(self, length, hook=lambda index: None):
        self.examples, self.hook, self.read = as_list(make_data(length)), hook, []

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        self.hook(index)
        self.read.append(index)
        return self.examples[index]

    def describe(self, index):
        return f"photos/{index}.jpg"


def error_of(action):
    try:
        action()
    except (jaxpar.InputError, OSError) as error:
        return str(error)


def one_result(folder, devices=None):
    """The last batch, 7 of 16 rows, leaves a host none."""
    results = {}
    for strategy in ("sharded", "pmap", "fsdp"):
        data = Watched(103)
        trainer = make_trainer(devices=devices, strategy=strategy, workers=2)
        history = trainer.fit(jaxpar.data.map(data, jitter), epochs=2, val=make_data(1))
        results[strategy] = {
            "weights": weights(trainer.model),
            "history": history,
            "scores": trainer.evaluate(make_data(9)),
            "logits": trainer.predict(make_data(9), logits_of),
        }
    sockets = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
    return {"results": results, "reads": len(data.read), "listening": sockets}


def train(folder, strategy="sharded", pause=0.0, devices=None, out="run", crash_once_at=None, **policy):
    class Marker(jaxpar.Callback):
        def on_step(self, trainer, logs):
            if [cluster.rank(), trainer.step] == crash_once_at and not (folder / "crashed").exists():
                (folder / "crashed").touch()
                os.kill(os.getpid(), signal.SIGKILL)

    trainer = make_trainer(
        optimizer=MOMENTUM,
        devices=devices,
        strategy=strategy,
        out=folder / out,
        checkpoints=jaxpar.Checkpoints(**policy),
        callbacks=[Marker()] if crash_once_at else [],
        quiet=False,
    )
    started_at = trainer.step
    (folder / f"started-{cluster.rank()}").write_text(str(started_at))
    data = jaxpar.data.map(Watched(103, lambda index: time.sleep(pause * cluster.world_size())), jitter)
    try:
        history = trainer.fit(data, epochs=3, log_every=2)
    finally:
        print(f"ended at step {trainer.step}")
    return {"weights": weights(trainer.model), "history": history, "started_at": started_at}


def whole_run(folder, devices=None):
    """Trains with split weights, continues in a new trainer, and reads everything back."""

    def trainer():
        return make_trainer(optimizer=MOMENTUM, devices=devices, strategy="fsdp", out=folder / "run")

    data = jaxpar.data.map(make_data(), jitter)
    trainer().fit(data, steps=3)
    resumed = trainer()
    return {
        "started_at": resumed.step,
        "history": resumed.fit(data, epochs=1, val=make_data(9)),
        "loaded": weights(jaxpar.load_weights(Net(), folder / "run", "latest")),
        "logits": resumed.predict(make_data(21), logits_of),
        "stored": np.array(resumed.predict(make_data(21), logits_of, out=folder / "predictions").arrays),
    }


def together(folder):
    """Many short checks in one job, since starting processes is what takes the time."""
    rank = cluster.rank()
    print(f"hello from {rank}")
    found = {
        "place": (rank, cluster.world_size(), cluster.local_rank()),
        "gathered": cluster.gather({"rank": rank, "array": np.arange(2) + rank}),
        "broadcast": cluster.broadcast(("from", rank), root=1),
        "length": error_of(lambda: make_trainer(devices=None).fit(make_data(20 + rank), epochs=1)),
        "batch": error_of(lambda: make_trainer(devices=None, batch_size=8 + rank)),
        "weights": error_of(lambda: make_trainer(Net(seed=rank), devices=None)),
        "folder": error_of(lambda: make_trainer(devices=None, out=folder / str(rank))),
        "sampler": error_of(lambda: make_trainer(devices=None).fit(make_data(), steps=1, sampler=lambda *_: [[rank]])),
    }

    class OnlyOneStops(jaxpar.Callback):
        def on_step(self, trainer, logs):
            if rank == 1 and trainer.step == 3:
                trainer.stop()

    def fails(index):
        if index in (2, 7):
            raise OSError("truncated")

    options = {"batch_size": 8, "devices": None, "tolerance": jaxpar.Tolerance(unreadable_examples=2), "quiet": False}
    trainer = make_trainer(callbacks=[OnlyOneStops()], out=folder / "run", **options)
    found["short"] = trainer.fit(make_data(9), epochs=1, val=make_data(1))[-1]
    trainer.fit(make_data(9), epochs=5)
    found["stopped_at"] = trainer.step
    found["skipping"] = trainer.evaluate(Watched(9, fails)), list(trainer.unreadable)
    found["collated"] = trainer.predict(
        [[1] * n for n in range(1, 9)],
        lambda _, batch: batch.sum(1),
        collate=lambda rows: np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows]),
    )
    found["draws"] = [draws(workers, devices=None) for workers in (0, 4)]
    if rank == 1:
        found["alone"] = weights(jaxpar.load_weights(Net(), folder / "run", "latest")), weights(trainer.model)
    trainer.fit(make_data(9), steps=4)  # Saves, after one host has loaded alone.
    found["saved_after"] = weights(jaxpar.load_weights(Net(), folder / "run", 4)), weights(trainer.model)
    found["cache"] = cache_location()
    return found


def draws(workers, devices):
    """What a transform draws for each of 16 copies of one example, as the loss sees it in each of two epochs."""

    def noting(params, x, ctx):
        return params * x, {"drawn": jaxpar.metrics.Sum(x[:, None] * (ctx.index[:, None] == np.arange(16)))}

    copies = jaxpar.data.map([0.0] * 16, lambda x, rng: x + rng.random())
    history = make_trainer(np.ones(()), loss=noting, workers=workers, devices=devices).fit(copies, epochs=2)
    return [record[f"drawn/{row}"] for record in history for row in range(16)]


def fail(folder, how, rank=1):
    def hook(index):
        if cluster.rank() == rank and trainer.step >= 3:
            (folder / "failing").touch()
            if how == "block":
                time.sleep(3600)
            elif how == "unreadable":
                raise OSError("truncated")
            else:
                os.kill(os.getpid(), getattr(signal, how))

    class Raising(jaxpar.Callback):
        def on_epoch(self, trainer, logs):
            if cluster.rank() == rank:
                raise SystemExit(0) if how == "exit" else KeyError("planted")

    from_callback = how in ("raise", "exit")
    trainer = make_trainer(devices=None, callbacks=[Raising()] if from_callback else [])
    trainer.fit(Watched(103) if from_callback else Watched(103, hook), epochs=1000)


def slow_but_alive(folder, compiling):
    """Each kind of slow work goes on in one rank, while the other waits, until rank 0 has seen the timeout pass."""
    done = set()

    def once(what, rank, least=0):
        if cluster.rank() == rank and what not in done:
            done.add(what)
            time.sleep(least)
            while f"this may be alive: rank {rank} is {what}" not in (folder / "output.txt").read_text():
                time.sleep(0.1)
            time.sleep(1)

    def slow_to_trace(model, batch):
        once("compiling", 1, compiling)
        return loss(model, batch)

    class Own(jaxpar.Callback):
        def on_epoch(self, trainer, logs):
            with cluster.slow_work("uploading samples"):
                once("uploading samples", 0)

    trainer = make_trainer(loss=slow_to_trace, devices=None, callbacks=[Own()])
    data = Watched(32, lambda index: once("loading a batch", 0))
    trainer.fit(data, epochs=2, val=lambda trainer: once("running the val function", 0) or {"score": 1.0})
    return {"done": done, "step": trainer.step}


def large_broadcast(folder):
    """The most memory that a rank holds, in copies of the value."""
    size, copies = 200_000_000, {}
    makers = {"array": lambda: {"x": np.full(size // 4, 7, np.float32)}, "bytes": lambda: (b"7" * size,)}
    for kind, make in makers.items():
        release_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = psutil.Process().memory_info().rss
        [arrived] = jax.tree.leaves(cluster.broadcast(make() if cluster.rank() == 0 else None))
        peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        copies[kind] = (peak - before) / size
        assert (arrived.count(b"7") if kind == "bytes" else 4 * np.count_nonzero(arrived == 7)) == size
        del arrived
    return copies


def full_disk(folder):
    """Past a file-size limit, writes fail as they do on a full disk."""
    trainer = make_trainer(Net(width=4096), devices=None, out=folder / "run")
    trainer.fit(make_data(), steps=2)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    trainer.fit(make_data(), steps=4)


def predict(folder, batch_size, die_at=None):
    def hook(index):
        if index == 223:
            raise OSError("truncated")
        if die_at and index == die_at // 2:
            time.sleep(1.5)  # Rows are marked once a second, and a fast machine would die before that.
        if die_at and 0 <= index - die_at < 64 and cluster.rank() == cluster.world_size() - 1:
            os.kill(os.getpid(), signal.SIGKILL)

    data = Watched(32_711, hook)
    trainer = make_trainer(devices=None, batch_size=batch_size, tolerance=jaxpar.Tolerance(unreadable_examples=1))
    stored = trainer.predict(data, logits_of, out=folder / "predictions")
    return {"logits": np.array(stored.arrays), "skipped": stored.skipped, "reads": len(data.read)}


def crossing(folder, devices=None):
    """Only the second host meets the unreadable example, and the last batch leaves it only padding."""

    def centred(params, batch):
        return (batch["x"] - batch["x"].mean(0)) @ params["w"]

    data = Watched(11, lambda index: 1 / (index - 6))
    options = {"batch_size": 8, "devices": devices, "tolerance": jaxpar.Tolerance(unreadable_examples=1)}
    trainer = make_trainer({"w": np.ones(6)}, loss=lambda *args: (centred(*args) ** 2).mean(), **options)
    trainer.fit(data, epochs=1, shuffle=False)
    return {"w": np.array(trainer.model["w"]), "outputs": trainer.predict(data, centred)}


def gpus(folder):
    return jax.config.values["jax_cuda_visible_devices"]


def join(folder):
    return {"ranks": cluster.gather((cluster.rank(), cluster.local_rank())), "devices": jax.device_count()}


if __name__ == "__main__":
    scenario, options = sys.argv[1], json.loads(sys.argv[2])
    folder = Path(options.pop("folder"))
    jaxpar.init(cloud_tpu="POD_HOST" in os.environ)
    outcome = globals()[scenario](folder, **options)
    np.save(folder / f"result-{cluster.rank()}.npy", outcome)
