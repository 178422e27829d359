"""The language loss, the stages and the plateau rule."""

from types import SimpleNamespace

import jax
import numpy as np
from flax import nnx
from scipy.special import log_softmax

from experiments.regions.language.writer import Writer
from experiments.regions.settings import RegionsSettings
from experiments.regions.stages import TERMS, Plateau, Stages
from jaxpar.models import Gpt2Config
from tests.experiments.regions.tiny import random_gpt2


def test_the_language_loss_counts_each_token_up_to_the_end_token_and_none_after():
    rng, end = np.random.default_rng(0), 5
    writer = Writer(random_gpt2(Gpt2Config(6, end, 72, 1, 4, 2, 4)), 3, nnx.Rngs(0))
    features = rng.normal(size=(2, 4, 3)).astype(np.float32)
    lengths = np.array([[0, 25, 3, 0], [24, 0, 72, 1]])  # The turns need 72, 24, 24 and no tokens.
    tokens = np.where(np.arange(72) < lengths[..., None] - 1, rng.integers(end, size=(2, 4, 72)), end)

    inputs = np.concatenate([np.full((8, 1), end), tokens.reshape(8, 72)[:, :-1]], 1)
    logits = jax.jit(lambda w: w.gpt2(inputs, w.condition(features.reshape(8, 3))))(writer)
    each = -np.take_along_axis(log_softmax(logits, -1).reshape(2, 4, 72, 6), tokens[..., None], -1)[..., 0]
    expected = [sum(each[image, region, : lengths[image, region]].sum() for region in range(4)) for image in (0, 1)]

    np.testing.assert_allclose(jax.jit(Writer.surprise)(writer, features, tokens, lengths), expected, rtol=1e-5)


def test_a_part_is_untouched_until_its_stage_and_then_starts_afresh():
    settings = RegionsSettings(learning_rate=0.1, weight_decay=0.5)
    optimizer = Stages.of_run(settings, 10).optimizer(settings, 10)
    params = {part: {"kernel": np.float32(1)} for part in ("detector", "classifiers", "writer")}
    state, update, moves = optimizer.init(params), jax.jit(optimizer.update), []
    for _ in range(5):
        updates, state = update(params, state, params)
        moves.append([float(updates[part]["kernel"]) for part in params])

    full = -0.1 * (1 + 0.5)
    np.testing.assert_allclose(moves, [[full, 0, 0]] * 3 + [[full, full, 0], [full, full, full]], rtol=1e-4)


def test_the_rate_halves_on_a_plateau_and_is_whole_again_in_the_next_stage():
    trainer = SimpleNamespace(step=1, scalars={"lr_scale": 1.0})
    trainer.set_scalar = trainer.scalars.__setitem__
    plateau, scales = Plateau(Stages(5, 9)), []
    for number in range(28):
        logs = {f"val/{term}": 1 - 1e-5 * number for terms in TERMS for term in terms}
        plateau.on_eval(trainer, logs | {"val/language": 100 - number})  # Not yet trained, so not watched.
        scales.append(trainer.scalars["lr_scale"])
        resumed = Plateau(Stages(5, 9))
        resumed.load_state_dict(plateau.state_dict())
        plateau = resumed

    assert scales == [1] * 11 + [0.5] * 16 + [0.25]
    trainer.step = 5
    plateau.on_step(trainer, {})
    assert trainer.scalars["lr_scale"] == 1
