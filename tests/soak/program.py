"""The run that the soak disturbs. The fork server imports this, so nothing here may start JAX's backend."""

import atexit
import faulthandler
import gc
import hashlib
import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxpar
from jaxpar import Checkpoints, Exact, Trainer, cluster
from jaxpar.report._records import record_in
from jaxpar.runs._catalog import Catalog
from jaxpar.storage import Log
from jaxpar.storage._location import Location
from tests.soak.faults import Trap, tell

STEPS, SAVE_EVERY, LANES = 46, 3, 4
_TIMING = "examples_per_second"


def examples(count, seed):
    rng = np.random.default_rng(seed)
    return [{"x": x, "y": np.sin(x[0])} for x in rng.normal(size=(count, 128)).astype(np.float32)]


def model():
    """The frozen layer is large enough to be stored once, for all checkpoints."""
    rng = np.random.default_rng(0)
    shapes = {"frozen": (128, 128), "head": (128,)}
    return {name: rng.normal(scale=0.1, size=shape).astype(np.float32) for name, shape in shapes.items()}


def loss(params, batch):
    return (jnp.tanh(batch["x"] @ params["frozen"]) @ params["head"] - batch["y"]) ** 2


def train(out, strategy, fault):
    trap = Trap(fault if fault and fault.rank == int(os.environ["JAXPAR_RANK"]) else None, out)

    class Steps(jaxpar.Callback):
        def on_step(self, trainer, logs):
            if trap.step is None:
                tell("stepped")
            trap.step = trainer.step
            trap.reach("training")

    def validating(example, rng):
        trap.reach("validation")
        return example

    def jitter(example, rng):
        return {**example, "x": example["x"] + rng.normal(scale=0.1, size=128).astype(np.float32)}

    jaxpar.init()
    trainer = Trainer(
        *(model(), optax.sgd(0.02, momentum=0.9), loss),
        batch_size=8,
        out=out,
        strategy=strategy,
        exact=Exact(LANES),
        trainable="head",
        checkpoints=Checkpoints(every_steps=SAVE_EVERY),
        callbacks=[Steps()],
    )
    tell("resumed", step=trainer.step)
    data, val = jaxpar.data.map(examples(37, 1), jitter), jaxpar.data.map(examples(13, 2), validating)
    history = trainer.fit(data, steps=STEPS, val=val, log_every=2)
    if cluster.rank() == 0 and not (fault and trap.has_struck):
        tell("result", **result(Location.of(out), history))


def result(run, history):
    """All that a user would look at, without the timings."""

    def digest(which):
        weights = jaxpar.load_weights(model(), str(run), which)
        return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(weights))).hexdigest()

    def timeless(record):
        return record and {key: x for key, x in record.items() if key != _TIMING}

    return {
        "weights": {which: digest(which) for which in ("latest", "best")},
        "history": list(map(timeless, history)),
        "metrics.jsonl": [timeless(record_in(line)) for _, line in Log(run, "metrics.jsonl").lines()],
        "best step": Catalog(run).choose("best")["step"],
        "report.html": (run / "report.html").read().rstrip().endswith(b"</html>"),
    }


def rank(output, environment, *arguments):
    """A forked process ends with neither the hook for errors nor the exit handlers, so both are called here."""
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    os.environ.update(environment)
    faulthandler.register(signal.SIGUSR1)
    try:
        train(*arguments)
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()


gc.freeze()  # Or each process would copy all imported objects, only to find them alive.
