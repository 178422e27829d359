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
import obstore  # noqa: F401
import optax
import orbax.checkpoint  # noqa: F401 (jaxpar imports these at their first use, which would be most of a start.)
import tensorboardX  # noqa: F401

import jaxpar
from jaxpar import Checkpoints, Exact, Trainer, cluster
from jaxpar.report._records import record_in
from jaxpar.runs import Catalog
from jaxpar.storage import Location, Log
from tests.soak.faults import SAVE_EVERY, STEPS, Trap, tell

LANES = 4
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


def train(out, strategy, fault, file_faults):
    own = int(os.environ["JAXPAR_RANK"])
    trap = Trap(fault if fault and fault.rank == own else None, [] if own else file_faults, out)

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
    if cluster.rank() == 0 and not trap.has_struck:
        tell("result", **result(Location.of(out), history))


def lines_of(run):
    return [timeless(record_in(line)) for _, line in Log(Location.of(run), "metrics.jsonl").lines()]


def timeless(record):
    return record and {key: x for key, x in record.items() if key != _TIMING}


def result(run, history):
    """All that a user would look at, without the timings."""

    def digest(which):
        weights = jaxpar.load_weights(model(), str(run), which)
        return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(weights))).hexdigest()

    try:
        best = [Catalog(run).choose("best")["step"], digest("best")]
    except jaxpar.InputError as error:  # A fault may have deleted its files.
        best = str(error)
    return {
        "weights": digest("latest"),
        "best": best,
        "history": list(map(timeless, history)),
        "metrics.jsonl": lines_of(run),
        "changes": jaxpar.read_config(run)["changes"],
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
