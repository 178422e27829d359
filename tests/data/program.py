"""The user's program in the multi-process tests: `python -m tests.data.program SCENARIO JSON_OPTIONS`."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np

import jaxpar
from jaxpar import cluster
from jaxpar.data import mix, pack, shards
from tests.data.files import ids_of, plain, trainer


def train(folder, *, workers=0, devices=None, killed_at=None, run=None):
    """Each step's sum of tokens, weighted by their places in the batch."""
    folder, seen = Path(folder), {}
    both = [shards(folder / "parquet"), shards(folder / "jsonl")]
    zipped = jaxpar.data.zip({"a": pack(both[1], 32), "b": ids_of(both[0])}, counts={"b": 2})
    zipped = jaxpar.data.map(zipped, lambda x, _: x["a"] | {"tokens": x["a"]["tokens"] + x["b"]["id"].max()})
    packed = mix([pack(mix(both, [7, 3]), 32), pack(both[0], 32, measure=False), zipped], [2, 1, 1])

    def loss(model, batch, ctx):
        rows = ctx.gather(batch["tokens"] * (batch["positions"] + 1) % 101).sum(1)
        signature = (rows * np.arange(1, len(rows) + 1)).sum()
        return (model["w"] - batch["tokens"][:, 0] % 7) ** 2, {"rows": signature + 0.0 * batch["tokens"][:, 0]}

    class Watch(jaxpar.Callback):
        def on_step(self, _, logs):
            seen[logs["step"]] = round(logs["rows"])
            if logs["step"] == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)

    workers = jaxpar.data.Processes(2) if workers == "processes" else workers
    options = {"out": run and folder / run, "checkpoints": jaxpar.Checkpoints(every_steps=4), "callbacks": [Watch()]}
    trainer(loss=loss, batch_size=16, workers=workers, devices=devices, **options).fit(packed, steps=30, log_every=1)
    return seen


def passes(folder, *, url, files):
    """Shuffled epochs over a server, then predictions, and an iterable."""
    each, result = trainer(batch_size=64, devices=None), {}
    for suffix in ("parquet", "tar"):
        source = ids_of(shards(f"{url}/{suffix}/part-{{00..{files - 1:02}}}.{suffix}"))
        result[suffix] = each.fit(source, epochs=1)[-1]["total"]
        each = trainer(batch_size=64, devices=None)

    written, write = [], jaxpar.runs._predictions.PredictionWriter.write
    jaxpar.runs._predictions.PredictionWriter.write = lambda *args: written.append(len(args[1])) or write(*args)
    local = shards(Path(folder, "parquet"))
    for name, data in {"shards": ids_of(local), "iterable": ({"id": plain(local[n])["id"]} for n in range(65))}.items():
        result[name] = np.array(each.predict(data, lambda _, batch: batch["id"], out=Path(folder, name)).arrays)
    try:
        each.evaluate({"id": cluster.rank()} for _ in range(9))
    except jaxpar.InputError as error:
        result["split by rank"] = str(error)
    return result | {"written": sum(written)}


if __name__ == "__main__":
    options = json.loads(sys.argv[2])
    if options.pop("own_cache", False):
        os.environ["JAXPAR_CACHE"] += f"/{cluster.rank()}"
    jaxpar.init()
    np.save(Path(options["folder"], f"result-{cluster.rank()}.npy"), globals()[sys.argv[1]](**options))
