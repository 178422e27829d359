"""DPO: raises the chosen answer's likelihood over the rejected one's, both measured against the starting model's."""

from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx

import jaxpar
from experiments.dpo.settings import DpoSettings
from experiments.shared.texts import Record, Texts, Tokens, preference
from experiments.shared.tuning import Tuning
from jaxpar.models import Decoder


class Dpo(Tuning[DpoSettings]):
    RATE = 1e-6

    def examples(self, records: Any) -> Any:
        return jaxpar.data.map(records, partial(_pair, self.texts))

    def fit_options(self) -> dict[str, Any]:
        return {"collate": self.padded}

    def prepared(self, model: Decoder, rngs: nnx.Rngs) -> Decoder:
        """Under adapters, the starting model is still there. Otherwise the model carries a frozen copy of it."""
        if not self.settings.lora:
            model.reference = jax.tree.map(lambda weight: weight, model)  # type: ignore[attr-defined]
        return super().prepared(model, rngs)

    def trainer_options(self) -> dict[str, Any]:
        return super().trainer_options() or {"trainable": nnx.Not(nnx.PathContains("reference"))}

    def loss(self, model: Any, batch: dict[str, jax.Array], ctx: jaxpar.Context) -> Any:
        def likelihoods(model: Decoder) -> jax.Array:
            tokens, trained = (jax.lax.collapse(batch[name], 0, 2) for name in ("tokens", "trained"))
            return -jaxpar.lm.token_losses(model, tokens, where=trained).sum(-1).reshape(-1, 2)

        reference = jaxpar.lm.without_adapters(model) if self.settings.lora else model.reference
        chosen, rejected = self.settings.beta * (likelihoods(model) - likelihoods(reference)).T
        metrics = {"accuracy": chosen > rejected, "chosen_reward": chosen, "rejected_reward": rejected}
        return -jax.nn.log_sigmoid(chosen - rejected), metrics


def _pair(texts: Texts, record: Record, _: Any) -> Tokens:
    """Each field is `[2, tokens]`: the prompt with the chosen answer, and with the rejected one."""
    prompt, *answers = preference(record)
    both = [texts.completed(prompt, answer, record) for answer in answers]
    longest = max(len(each["tokens"]) for each in both)
    return {name: np.stack([np.pad(each[name], (0, longest - len(each[name]))) for each in both]) for name in both[0]}
