"""`text eval` on the SST-2 dev sentences against transformers: DistilBERT in float32, every core for each.

It reads GLUE's `sst2/SST-2/dev.tsv` below the folder that JAXPAR_REAL_DATA names.
"""

import os
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import jaxpar
from benchmarks.timing import Comparison, interleave
from benchmarks.workload import DISTILBERT
from experiments.text.experiment import Text
from experiments.text.settings import TextSettings

MOST_ROUNDS = 3  # A round takes a minute on two cores.
FIXED_LENGTH = 128
FIXED_SENTENCES = 64  # At a fixed length every batch costs the same, so two give the rate.
PEERS = {
    "fixed": (f"a fixed length of {FIXED_LENGTH}", 2.0),
    "dynamic": ("dynamic padding", None),
    "sorted": ("dynamic padding, sorted by length", None),
}


def run(rounds: int) -> list[Comparison]:
    from benchmarks.peers.distilbert_transformers import Peer

    dev = Path(os.environ.get("JAXPAR_REAL_DATA", Path(__file__).parents[2] / "shared/data"), "sst2/SST-2/dev.tsv")
    if not dev.is_file():
        print("sst2: not run. Set JAXPAR_REAL_DATA to a folder that holds sst2/SST-2/dev.tsv.", file=sys.stderr)
        return []
    sentences, labels = zip(*(line.split("\t") for line in dev.read_text("utf-8").splitlines()[1:]), strict=True)

    jaxpar.init()
    experiment = Text(TextSettings(data=str(dev), weights=DISTILBERT), {})
    experiment.facts = experiment.pretrained_facts()
    trainer = jaxpar.Trainer(
        experiment.initial_model(nnx.Rngs(0)),
        optax.identity(),
        experiment.loss,
        batch_size=experiment.settings.batch_size,
        devices=jax.devices("cpu")[:1],  # The peer runs on the CPU too.
        quiet=True,
    )
    peer, right = Peer(DISTILBERT), set()

    def with_jaxpar() -> int:
        scores = experiment.evaluate(trainer, experiment.test_data())
        right.add(round(scores["accuracy"] * scores["examples"]))
        return len(sentences)

    def with_dynamic_padding(by_length: bool) -> int:
        found = peer.probabilities(sentences, by_length=by_length).argmax(-1)
        right.add(int(np.sum(found == np.array(labels, int))))
        return len(sentences)

    runs = {
        "jaxpar": with_jaxpar,
        "fixed": lambda: len(peer.probabilities(sentences[:FIXED_SENTENCES], length=FIXED_LENGTH)),
        "dynamic": lambda: with_dynamic_padding(by_length=False),
        "sorted": lambda: with_dynamic_padding(by_length=True),
    }
    timed = interleave("SST-2 evaluation", runs, rounds=min(rounds, MOST_ROUNDS), unit="sentences/s")
    if len(right) != 1:
        raise RuntimeError(f"The contenders disagree on how many sentences are right: {sorted(right)}.")
    return [
        timed.between("jaxpar", contender, f"{timed.name}, against transformers with {padding}", target)
        for contender, (padding, target) in PEERS.items()
    ]
