import jax
import numpy as np
import pytest

import jaxpar
from tests import toy

HOSTILE = '</td><script>document.title = "run"</script><img src=x onerror=alert(1)> & é'
NAMES = ("a/b", HOSTILE, "loss")


def loss(model, batch):
    per_example, metrics = toy.loss(model, batch)
    shares = jaxpar.metrics.Sum(
        jax.nn.one_hot(batch["label"], 3),
        lambda sums: dict(zip(NAMES, sums / sums.sum(), strict=True)),
    )
    pairs = jaxpar.metrics.confusion_matrix(toy.logits_of(model, batch).argmax(-1), batch["label"], 3, names=NAMES)
    return per_example, {**metrics, "share": shares, "pairs": pairs}


class Samples(jaxpar.Callback):
    def on_epoch(self, trainer, logs):
        trainer.log({"bleu": trainer.step / 100, f"said {HOSTILE}": HOSTILE, HOSTILE: np.eye(4)})


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A finished run's folder, its trainer and its history. Tests leave it as it is."""
    folder, options = tmp_path_factory.mktemp("runs") / "<b>first", {"ema": jaxpar.Ema(0.5), "callbacks": [Samples()]}
    trainer = toy.make_trainer(loss=loss, out=folder, metadata={HOSTILE: HOSTILE}, **options)
    return folder, trainer, trainer.fit(toy.make_data(), epochs=3, val=toy.make_data(20, seed=1), log_every=2)
