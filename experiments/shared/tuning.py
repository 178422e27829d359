"""What `sft`, `dpo` and `grpo` share: a pretrained decoder with its adapters, the optimizer, generation and export."""

import contextlib
import json
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import optax
from flax import nnx

import jaxpar
from experiments.shared.corpus import Corpus
from experiments.shared.experiment import Experiment, RunLength, log
from experiments.shared.export import Export
from experiments.shared.text_files import read_text
from experiments.shared.texts import Texts, question
from experiments.shared.tuning_settings import TuningSettings
from experiments.shared.weights import Weights
from jaxpar.models import Decoder, DecoderConfig

S = TypeVar("S", bound=TuningSettings)

_SHARDS = (".jsonl", ".jsonl.gz", ".json", ".json.gz", ".ndjson", ".parquet")
_RECIPES = ("sft", "dpo", "grpo")
_SHORTEST_ROW = 64


class Tuning(Experiment[S]):
    """A recipe gives its `examples` and its `loss`."""

    SCHEDULE_NEEDS_EPOCHS = False
    RATE: float  # The default learning rate for training all weights.

    @abstractmethod
    def examples(self, records: Any) -> Any:
        """One tokenised example for each record."""

    def rows(self, records: Any) -> Any:
        return self.examples(records)

    @cached_property
    def config(self) -> DecoderConfig:
        return DecoderConfig.read(self.facts["decoder"])

    @cached_property
    def texts(self) -> Texts:
        settings, template = self.settings, self._template() or self.facts.get("template")
        is_cut = getattr(settings, "cut", False)
        return Texts(str(self.origin), template, self.config.outline.end_tokens, settings.length, is_cut)

    @cached_property
    def corpus(self) -> Corpus:
        if self.settings.data is None:
            raise jaxpar.InputError("Give --data: records in JSON Lines or Parquet, as a path, a glob or a URL.")
        return Corpus(self.settings.data, _SHARDS, jaxpar.data.shards, self.settings.val_data)

    def _template(self) -> str | None:
        return read_text(Path(self.settings.chat_template).expanduser()) if self.settings.chat_template else None

    def pretrained_facts(self) -> dict[str, Any]:
        weights = self.weights
        assert weights is not None
        if weights.has_our_names and weights.experiment not in _RECIPES:
            raise jaxpar.InputError(f"--weights {weights} is a run, but not one of {', '.join(_RECIPES)}.")
        decoder = weights.facts.get("decoder") or json.loads(DecoderConfig.read(weights.location).text)
        return {"decoder": decoder, "template": self._template() or weights.facts.get("template")}

    def find_facts(self) -> dict[str, Any]:
        return self.pretrained_facts() | {"documents": self.corpus.digest} | self.origin_facts()

    def train_data(self) -> Any:
        return self.rows(self.corpus.train())

    def val_data(self) -> Any:
        """A single validation at the end would only repeat the final evaluation."""
        is_wanted = self.settings.eval_every_steps or (self.settings.epochs or 1) > 1
        return None if not is_wanted or (records := self.corpus.val()) is None else self.rows(records)

    def _test_records(self) -> Any:
        return self.corpus.test(self.facts.get("documents"))

    def test_data(self) -> Any:
        return self.rows(self._test_records())

    def padded(self, examples: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """Pads a batch to a power of two, so that few shapes are compiled. A plan is made for the longest."""
        longest = max(example["tokens"].shape[-1] for example in examples)
        length = self.settings.length
        length = length if self.settings.hardware else min(max(1 << (longest - 1).bit_length(), _SHORTEST_ROW), length)

        def filled(x: np.ndarray) -> np.ndarray:
            return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, length - x.shape[-1])]) if x.ndim else x

        return {name: np.stack([filled(np.asarray(example[name])) for example in examples]) for name in examples[0]}

    def prepared(self, model: Decoder, rngs: nnx.Rngs) -> Decoder:
        """Adds to a pretrained model what this run needs."""
        if rank := self.settings.lora:
            jaxpar.lm.lora(
                model, rank, alpha=self.settings.lora_alpha, targets=self.settings.lora_targets or None, rngs=rngs
            )
        return model

    def model(self, rngs: nnx.Rngs) -> Decoder:
        """Only its shapes are needed, by a plan and by the loading of a run."""
        return nnx.eval_shape(lambda: self.prepared(Decoder(self.config, nnx.Rngs(0)), nnx.Rngs(0)))

    def pretrained_model(self, weights: Weights, rngs: nnx.Rngs) -> Decoder:
        jaxpar.lm.merge(model := jaxpar.models.load(weights.location))
        return self.prepared(model, rngs)

    def warm_started(self, weights: Weights, rngs: nnx.Rngs) -> Decoder:
        """The earlier run's adapters are merged into its weights."""
        earlier = weights.description["settings"]

        def shapes() -> Decoder:
            model = Decoder(self.config, nnx.Rngs(0))
            if earlier["lora"]:
                jaxpar.lm.lora(
                    model, earlier["lora"], alpha=earlier["lora_alpha"], targets=earlier["lora_targets"] or None
                )
            return model

        with jax.ensure_compile_time_eval():  # The trainer may be tracing the function that builds the model.
            model = weights.fill(nnx.eval_shape(shapes), lambda name: not name.startswith("reference/"))
            jaxpar.lm.merge(model)
        return self.prepared(model, rngs)

    def trainer_options(self) -> dict[str, Any]:
        return {"trainable": nnx.LoRAParam} if self.settings.lora else {}

    def optimizer(self, length: RunLength) -> optax.GradientTransformation:
        settings = self.settings
        peak = settings.learning_rate or self.RATE * (10 if settings.lora else 1)
        rate = jaxpar.optim.warmup(optax.linear_schedule(peak, 0, length.steps), round(settings.warmup * length.steps))
        matrices = partial(jax.tree.map, lambda weight: weight.ndim > 1)
        return jaxpar.optim.optimizer("adamw", rate, weight_decay=settings.weight_decay, clip_norm=1.0, mask=matrices)

    def before_training(self, trainer: jaxpar.Trainer, test: Any) -> None:
        if self.settings.epochs and not self.settings.skip_unreadable:
            self._check_all(self.corpus.train())
        learning, frozen = (sum(x.size for x in part.values()) for part in (trainer.state.params, trainer.state.frozen))
        log.info("%s of %s weights learn.", f"{learning:,}", f"{learning + frozen:,}")
        scores = self.evaluate(trainer, test)
        log.info("Before training: %s.", ", ".join(f"{name} {value:.6g}" for name, value in scores.items()))

    def _check_all(self, records: Any) -> None:
        """Otherwise a bad record would end the run only when its turn came."""
        examples = self.examples(records)
        with jaxpar.cluster.slow_work("checking the records"):
            for index in range(jaxpar.cluster.rank(), len(records), jaxpar.cluster.world_size()):
                with naming(records, index, " To leave such records out, give --skip-unreadable N."):
                    examples[index]

    def evaluate(self, trainer: jaxpar.Trainer, data: Any) -> dict[str, float]:
        return trainer.evaluate(data, **self.fit_options())

    def _answers(self, trainer: jaxpar.Trainer, prompts: list[list[int]], stop: tuple[int, ...]) -> list[str]:
        options = {name: getattr(self.settings, name) for name in ("max_tokens", "temperature", "seed")}
        found = jaxpar.lm.generate(trainer, prompts, stop=stop, **options)
        return [self.texts.tokenizer.decode(text[: len(text) - (text[-1] in stop)]) for text in found]

    def generate(self, trainer: jaxpar.Trainer) -> dict[str, Any] | None:
        if self.settings.prompt is None:
            return None
        asked = [{"role": "user", "content": self.settings.prompt}]
        return {"answer": self._answers(trainer, [self.texts.prompt(asked, {})], self.texts.stop(asked))[0]}

    def predict(self, trainer: jaxpar.Trainer, folder: Path) -> dict[str, Any]:
        records, asked, prompts = self._test_records(), [], []
        for index in range(len(records)):
            with naming(records, index):
                asked.append(question(records[index]))
                prompts.append(self.texts.prompt(asked[-1][0], records[index]))
        stop = tuple(dict.fromkeys(token for prompt, _ in asked for token in self.texts.stop(prompt)))
        answers = zip(asked, self._answers(trainer, prompts, stop), strict=True)
        lines = [{"prompt": prompt, "answer": answer, "expected": expected} for (prompt, expected), answer in answers]
        if jaxpar.cluster.rank() == 0:
            with jaxpar.cluster.writing(folder, replace=True) as local:
                text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
                (local / "answers.jsonl").write_text(text, "utf-8", "backslashreplace")
        right = [_bare(line["answer"]) == _bare(line["expected"]) for line in lines if line["expected"] is not None]
        return {"prompts": len(lines)} | ({"accuracy": float(np.mean(right))} if right else {})

    def export(self, model: Decoder, to: Export) -> None:
        if not self.settings.adapter:
            jaxpar.models.save(model, to.folder, tokenizer=self.origin, dtype=self.settings.dtype, overwrite=True)
        elif "pretrained" in self.facts:
            raise jaxpar.InputError(
                "This run started from another, so no model lies under its adapters. Omit --adapter."
            )
        else:
            jaxpar.lm.save_adapter(model, to.folder, base=self.origin, overwrite=True)
        if self.facts["template"]:
            (to.folder / "chat_template.jinja").write_text(self.facts["template"], "utf-8")
        # A base model's files don't name the token that ends a turn, so transformers would write on past it.
        try:
            stop = self.texts.chat.stop
        except jaxpar.InputError:  # It has no chat template.
            return
        file = to.folder / "generation_config.json"
        stored = json.loads(read_text(file)) if file.exists() else {}
        file.write_text(json.dumps(stored | {"eos_token_id": stop}, indent=2) + "\n")


@contextlib.contextmanager
def naming(records: Any, index: int, advice: str = "") -> Iterator[None]:
    """Puts a record's file and line before an error about it."""
    try:
        yield
    except jaxpar.InputError as error:
        place = records.describe(index)
        raise jaxpar.InputError(f"{place}: {str(error).removeprefix(f'{place}: ')}{advice}") from None


def _bare(answer: str) -> str:
    """An answer counts as the expected one whatever its case, and whatever spaces or full stop are around it."""
    return answer.strip().rstrip(".!").casefold()
