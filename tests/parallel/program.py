"""Builds, trains under Adam, saves, and resumes. Arguments: the run, a model, its sizes and the memory."""

import json
import resource
import sys

import jax
import numpy as np
import optax

import jaxpar
from tests.parallel import models

jaxpar.init()
out, kind, width, depth, *memory = *sys.argv[1:3], *map(int, sys.argv[3:])
options = {"batch_size": 512, "memory": memory[0]} if memory else {"batch_size": 4, "strategy": "fsdp"}
data = models.rows(3 * options["batch_size"], width)
for steps in (2, 3):
    trainer = None  # Frees the first before the second is built.
    trainer = models.trainer_for(lambda: getattr(models, kind)(width, depth), optax.adam(1e-5), out=out, **options)
    history = trainer.fit(data, steps=steps)
found = {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, "loss": history[-1]["loss"]}
found["settings"] = trainer.settings
found["size"] = sum(weight.nbytes for weight in trainer.state.params.values())
found["norm"] = sum(float(np.abs(weight).sum(dtype=float)) for weight in jax.tree.leaves(trainer.model))
print(json.dumps(found))
