import jax
import pytest

import jaxpar
from tests import toy

HOSTILE = '</td><script>document.title = "run"</script><img src=x onerror=alert(1)> & é'


def loss(model, batch):
    per_example, metrics = toy.loss(model, batch)
    shares = jaxpar.metrics.Sum(
        jax.nn.one_hot(batch["label"], 3),
        lambda sums: dict(zip(("cat", HOSTILE, "a/b"), sums / sums.sum(), strict=True)),
    )
    return per_example, {**metrics, "share": shares}


def train(out, **options):
    trainer = toy.make_trainer(loss=loss, out=out, ema=jaxpar.Ema(0.5), metadata={HOSTILE: HOSTILE}, **options)
    return trainer, trainer.fit(toy.make_data(), epochs=3, val=toy.make_data(20, seed=1), log_every=2)


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A finished run's folder, its trainer and its history. Tests leave it as it is."""
    folder = tmp_path_factory.mktemp("runs") / "<b>first"
    return folder, *train(folder)
