"""A GAN and a teacher, each for a trainer and as a plain loop. Run as a module, it trains one and is killed."""

import os
import signal
import sys

import jax
import numpy as np
import optax
from flax import nnx

import jaxpar
from tests.toy import in_order, make_trainer

LENGTH, BATCH, STEPS = 37, 14, 6  # The third step has 9 rows.
DATA = dict(zip(("x", "z"), np.random.default_rng(0).normal(size=(2, LENGTH, 4)).astype(np.float32), strict=True))
SGD = {"d": optax.sgd(0.2, momentum=0.5), "g": optax.sgd(0.1)}


def mlp(outputs, rngs):
    return nnx.Sequential(nnx.Linear(4, 12, rngs=rngs), nnx.tanh, nnx.Linear(12, outputs, rngs=rngs))


def batches():
    return [{name: column[rows] for name, column in DATA.items()} for rows in in_order(LENGTH, BATCH, 2)]


class Gan(nnx.Module):
    def __init__(self):
        self.g, self.d = mlp(4, nnx.Rngs(0)), mlp(1, nnx.Rngs(1))

    def d_loss(self, batch):
        return nnx.softplus(-self.d(batch["x"])) + nnx.softplus(self.d(self.g(batch["z"])))

    def g_loss(self, batch):
        return nnx.softplus(-self.d(self.g(batch["z"])))

    def trainer(self, **options):
        losses = {"d": Gan.d_loss, "g": Gan.g_loss}
        return make_trainer(self, SGD, losses, trainable={"g": "g", "d": "d"}, batch_size=BATCH, **options)

    def by_hand(self):
        parts = {name: nnx.All(nnx.Param, nnx.PathContains(name)) for name in SGD}
        optimizers = {name: nnx.Optimizer(self, SGD[name], wrt=part) for name, part in parts.items()}

        @nnx.jit
        def step(model, d, g, batch):
            d.update(model, nnx.grad(lambda m: m.d_loss(batch).mean(), argnums=nnx.DiffState(0, parts["d"]))(model))
            g.update(model, nnx.grad(lambda m: m.g_loss(batch).mean(), argnums=nnx.DiffState(0, parts["g"]))(model))

        for batch in batches():
            step(self, optimizers["d"], optimizers["g"], batch)
        return self


class Taught(nnx.Module):
    def __init__(self):
        self.student, self.teacher = mlp(3, nnx.Rngs(0)), mlp(3, nnx.Rngs(1))

    def loss(self, batch):
        return (self.student(batch["x"]) - self.teacher(batch["x"] + batch["z"])) ** 2

    def follow(self, step):
        student, teacher = (nnx.state(part, nnx.Param) for part in (self.student, self.teacher))
        nnx.update(self.teacher, jax.tree.map(lambda s, t: t + (s - t) / (2 + step), student, teacher))

    def trainer(self, **options):
        options |= {"trainable": "student", "after_step": lambda model, ctx: model.follow(ctx.step)}
        return make_trainer(self, SGD["d"], Taught.loss, batch_size=BATCH, **options)

    def by_hand(self):
        part = nnx.All(nnx.Param, nnx.PathContains("student"))
        optimizer = nnx.Optimizer(self, SGD["d"], wrt=part)

        @nnx.jit
        def step(model, optimizer, batch, number):
            optimizer.update(model, nnx.grad(lambda m: m.loss(batch).mean(), argnums=nnx.DiffState(0, part))(model))
            model.follow(number)

        for number, batch in enumerate(batches()):
            step(self, optimizer, batch, number)
        return self


class Kill(jaxpar.Callback):
    def on_step(self, trainer, logs):
        if trainer.step == 5:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    jaxpar.init(cpu_devices=3)
    options = {"devices": 3, "callbacks": [Kill()], "checkpoints": jaxpar.Checkpoints(every_steps=2)}
    globals()[sys.argv[1]]().trainer(out=sys.argv[2], strategy="pmap", **options).fit(DATA, steps=STEPS, shuffle=False)
