"""GRPO: draws several answers to each prompt, and reinforces those whose reward is above their group's mean.

The loss itself draws the answers, with the present weights and the keys of its rows. So a step is one program that
depends on its number alone, and it resumes and takes `exact=` like any other.
"""

from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxpar
from experiments.grpo.rewards import Rewards
from experiments.grpo.settings import GrpoSettings
from experiments.shared.texts import Texts, Tokens, question
from experiments.shared.tuning import Tuning
from jaxpar.lm import Search, Starts
from jaxpar.models import Decoder


class Grpo(Tuning[GrpoSettings]):
    RATE = 1e-6
    _stop: tuple[int, ...] = ()

    @cached_property
    def rewards(self) -> Rewards:
        return Rewards(self.settings.reward, lambda: self.texts)

    def find_facts(self) -> dict[str, Any]:
        return super().find_facts() | {"reward": self.rewards.digest}

    def examples(self, records: Any) -> Any:
        prompts = _Prompts(records, self.rewards.first_number(records), self.texts)
        self._stop = self._stop or self.texts.stop(records[0].get("prompt"))
        return prompts

    def fit_options(self) -> dict[str, Any]:
        return {"collate": self.padded}

    def loss(self, model: Decoder, batch: dict[str, jax.Array], ctx: jaxpar.Context) -> Any:
        settings, count = self.settings, self.settings.completions
        starts = Starts.after(model, batch["tokens"], batch["length"] * ctx.valid, ctx.keys).repeated(count)
        search = Search(self._stop, settings.max_tokens, temperature=settings.sampling_temperature)
        answers, lengths = (x.reshape(-1, count, *x.shape[1:]) for x in search(model, starts)[:2])
        rewards = jaxpar.parallel.per_device(self._rewards_of)(batch["number"], answers, lengths)
        loss = objective(model, batch["tokens"], batch["length"], answers, lengths, rewards, search.temperature)
        return loss, {"reward": rewards, "answer_tokens": lengths}

    def _rewards_of(self, numbers: jax.Array, answers: jax.Array, lengths: jax.Array) -> jax.Array:
        if self.settings.hardware:  # The compiler of a plan has no host to call.
            return answers.sum(-1, dtype=jnp.float32)
        return jax.pure_callback(
            self.rewards, jax.ShapeDtypeStruct(lengths.shape, "float32"), numbers, answers, lengths
        )


def objective(
    model: Decoder,
    prompts: jax.Array,
    starts: jax.Array,
    answers: jax.Array,
    lengths: jax.Array,
    rewards: jax.Array,
    temperature: float,
) -> jaxpar.Mean:
    """The mean over all tokens of `answers`, `[rows, answers, tokens]`. Each prompt has `starts` tokens."""
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
    place = jnp.arange(prompts.shape[1] + answers.shape[2]) - starts[:, None, None]
    prompts = jnp.pad(prompts, ((0, 0), (0, answers.shape[2])))[:, None]
    tokens = jnp.where(place < 0, prompts, jnp.take_along_axis(answers, place.clip(0, answers.shape[2] - 1), 2))
    losses = jaxpar.lm.token_losses(model, jax.lax.collapse(tokens, 0, 2), temperature=temperature)
    # The answers are those of the present weights, so the ratio is 1, and a clip would never act. Its gradient counts.
    ratios = jnp.exp(jax.lax.stop_gradient(losses) - losses).reshape(tokens.shape)
    return jaxpar.Mean(-ratios * advantages[..., None], (place >= 0) & (place < lengths[..., None]))


class _Prompts:
    """Each prompt's tokens, and the number by which the reward finds its record."""

    def __init__(self, records: Any, first: int, texts: Texts) -> None:
        self._records, self._first, self._texts, self.describe = records, first, texts, records.describe

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Tokens:
        record = self._records[index]
        tokens = self._texts.prompt(question(record)[0], record)
        numbers = {"tokens": tokens, "length": len(tokens), "number": self._first + index}
        return {name: np.array(value, np.int32) for name, value in numbers.items()}
