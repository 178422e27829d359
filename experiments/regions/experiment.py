"""The region-guided report generator, put together."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx

import jaxpar
from experiments.regions.data.examples import Examples, Images, nudged, require_labels
from experiments.regions.data.requests import DrawnBoxes, picked_places, with_boxes
from experiments.regions.data.splits import Split, region_names, split_readers
from experiments.regions.detector.model import DetectorConfig
from experiments.regions.inference import Describe, described
from experiments.regions.language.bert_score import BertScore
from experiments.regions.language.merges import learn_merges
from experiments.regions.language.vocabulary import Vocabulary
from experiments.regions.loss import report_loss
from experiments.regions.model import ReportModel
from experiments.regions.page import write_pages
from experiments.regions.results import Results
from experiments.regions.scoring.original import OriginalScores
from experiments.regions.scoring.text import TextMetrics
from experiments.regions.settings import REQUESTS, RegionsSettings
from experiments.regions.stages import Plateau, Stages
from experiments.regions.weights.layout import load_original, original_tensors
from experiments.regions.weights.whole import (
    PUBLISHED_DECODER,
    facts_of_whole,
    is_original,
    original_settings,
    pretrained_vocabulary,
    tokenizer_in_export,
)
from experiments.shared.experiment import Experiment, RunLength
from experiments.shared.export import Export
from experiments.shared.folders import report_unused
from experiments.shared.layers import resnet
from experiments.shared.resnet_weights import ResNetWeights
from experiments.shared.settings import flag
from experiments.shared.splits import Splits
from experiments.shared.vision import MOST_WORKERS
from experiments.shared.weights import Weights
from jaxpar.models import Gpt2, Gpt2Config, ResNet, load

log = logging.getLogger("jaxpar.experiments")

_PARTS = ("arch", "width", "decoder", "merges")  # The facts that a whole model in --weights decides.


class Regions(Experiment[RegionsSettings]):
    stages = Stages(0, 0)  # Until `optimizer` is told the run's length.

    @cached_property
    def root(self) -> Path:
        return jaxpar.cluster.fetch(str(self.settings.data))

    @cached_property
    def splits(self) -> Splits[Split]:
        return Splits(self.root, split_readers(self.root, self.settings.encoding), lambda split: split)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        if self.facts["merges"] is not None:
            return Vocabulary.from_merges(self.facts["merges"])
        source = tokenizer_in_export(self.weights) or self.settings.tokenizer or str(self.origin)
        return pretrained_vocabulary(source, Gpt2Config(**self.facts["decoder"]), self.settings.as_original)

    @cached_property
    def whole_facts(self) -> dict[str, Any] | None:
        """Those of the model in `--weights`, unless that is a bare GPT-2."""
        return facts_of_whole(self.weights, self.settings) if self.weights else None

    @cached_property
    def backbone_weights(self) -> ResNetWeights | None:
        return ResNetWeights(self.settings.backbone_weights) if self.settings.backbone_weights else None

    @cached_property
    def similarity(self) -> BertScore | None:
        return BertScore(self.settings.similarity_weights) if self.settings.similarity_weights else None

    @classmethod
    def settings_in(cls, weights: Weights, *, training: bool) -> dict[str, Any]:
        return original_settings(weights) if is_original(weights) else {}

    def pretrained_facts(self) -> dict[str, Any]:
        return self.whole_facts or super().pretrained_facts()

    def find_facts(self) -> dict[str, Any]:
        settings, whole, unsplit = self.settings, self.whole_facts, self.splits.facts()
        train = self._split(self.splits.train())
        names = region_names(self.splits["train"])
        require_labels(train, names)
        report_unused(self.root, (file for split in self.splits.names for file in self.splits[split].files()))
        if whole and settings.backbone_weights:
            raise jaxpar.InputError(
                f"--weights {self.weights} has a backbone of its own. Leave --backbone-weights out."
            )
        parts = {key: whole[key] for key in _PARTS} if whole else self._new_parts(train, names)
        if parts["merges"] is not None and (settings.as_original or settings.tokenizer):
            asked = "--as-original" if settings.as_original else "--tokenizer"
            raise jaxpar.InputError(f"{asked} needs a pretrained decoder. Give --weights {PUBLISHED_DECODER}.")
        synthetic = train.synthetic or bool(whole and whole["synthetic"])
        return {"regions": names, "synthetic": synthetic, **parts, **unsplit, **self.origin_facts()}

    def _new_parts(self, train: Split, names: list[str]) -> dict[str, Any]:
        settings, backbone = self.settings, self.backbone_weights
        if self.weights and not self.weights.has_our_names:
            merges, decoder = None, Gpt2Config.read(self.weights.location)
        else:
            log.info("Learning a decoder from scratch. The published recipe has --weights %s.", PUBLISHED_DECODER)
            merges = learn_merges(region.sentence for record in train.records for region in record.in_order(names))
            vocabulary, (layers, width, heads) = Vocabulary.from_merges(merges), settings.decoder
            decoder = Gpt2Config(
                len(vocabulary), vocabulary.end_token, settings.max_tokens, layers, width, heads, 4 * width
            )
        return {
            "arch": settings.arch or (backbone.arch if backbone else "resnet50"),
            "width": settings.width or (backbone.width if backbone else 64),
            "decoder": dataclasses.asdict(decoder),
            "merges": merges,
        }

    def train_data(self) -> Any:
        examples = self._examples(self.splits.train())
        return jaxpar.data.map(examples, nudged) if self.settings.augment else examples

    def val_data(self) -> Examples | None:
        return self._examples(self.splits.val()) if self.splits.validates else None

    def test_data(self) -> tuple[Split, TextMetrics, OriginalScores]:
        for name in REQUESTS:
            if getattr(self.settings, name):
                raise jaxpar.InputError(f"{flag(name)} is only for predict. Metrics are of the model's own choice.")
        split = self._split(self.splits.test(self.facts))
        require_labels(split, self.facts["regions"])
        _ = self.similarity  # A fault in it shouldn't wait for the end of training.
        return split, TextMetrics(), OriginalScores(self.settings.cider_frequencies, with_meteor=self.settings.meteor)

    def default_workers(self) -> int:
        return min(os.cpu_count() or 1, MOST_WORKERS)

    def model(self, rngs: nnx.Rngs) -> ReportModel:
        return self._model(self._backbone(rngs), None, self.facts["regions"], rngs)

    def initial_model(self, rngs: nnx.Rngs) -> ReportModel:
        weights, backbone, names = self.weights, self._backbone(rngs), self.facts["regions"]
        if weights and (self.whole_facts or weights.has_our_names):
            _ = self.vocabulary  # A missing tokenizer shouldn't wait for the weights.
            own_names = (self.whole_facts or self.facts)["regions"]
            empty = nnx.eval_shape(lambda: Gpt2(Gpt2Config(**self.facts["decoder"]), nnx.Rngs(0)))
            model = self._model(backbone, empty, own_names, rngs)
            if weights.has_our_names:
                weights.fill(model)
            else:
                load_original(model, weights.tensors, weights)
            if own_names != names:
                log.info("%d of the regions are new to %s, and start afresh.", len({*names} - {*own_names}), weights)
                model.detector.change_regions(own_names, names, rngs)
        else:
            if self.backbone_weights:
                self.backbone_weights.fill(backbone)
            model = self._model(backbone, load(weights.location) if weights else None, names, rngs)
        if self.settings.as_original:
            model.writer.take_positions_from_words()
        return model

    def export(self, model: ReportModel, to: Export) -> None:
        tokenizer = None if to.is_file or self.facts["merges"] is not None else self.vocabulary.to_json()
        to.write(original_tensors(model), "rgrg")
        if tokenizer:
            (to.folder / "tokenizer.json").write_text(tokenizer, encoding="utf-8")
        if not self.settings.as_original:
            log.warning(
                "RGRG's own code will give other boxes and sentences with these weights, since it rounds its anchors "
                "and takes positions from the word table. To deploy there, train with --as-original."
            )

    def loss(self, model: ReportModel, batch: dict[str, jax.Array], ctx: jaxpar.Context) -> Any:
        return report_loss(model, batch, ctx, self.stages)

    def optimizer(self, length: RunLength) -> optax.GradientTransformation:
        self.stages = Stages.of_run(self.settings, length.steps, all_trained=self.whole_facts is not None)
        self.stages.announce()
        return self.stages.optimizer(self.settings, length.steps)

    def trainer_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"callbacks": [Plateau(self.stages)] if self.settings.schedule == "plateau" else []}
        if self.facts["merges"] is None:
            options["trainable"] = lambda path, _: path[:2] != ("writer", "gpt2")
        return options

    def evaluate(self, trainer: jaxpar.Trainer, data: tuple[Split, TextMetrics, OriginalScores]) -> dict[str, float]:
        settings, (split, text_metrics, original) = self.settings, data
        beside_run = f"{settings.local_out}-predictions" if settings.local_out else None
        folder = settings.predictions or beside_run
        with self._results(trainer, split, Path(folder).expanduser() if folder else None) as results:
            metrics = results.metrics(text_metrics, original)
            if settings.predictions and jaxpar.cluster.rank() == 0:
                with jaxpar.cluster.writing(settings.predictions, replace=True) as local:
                    results.write_for_chexbert(local / "chexbert")
        if settings.skip_unreadable:
            metrics["unreadable"] = float(len(results.skipped))
        return metrics | {"synthetic": float(results.synthetic)}

    def predict(self, trainer: jaxpar.Trainer, folder: Path) -> dict[str, Any]:
        if self.settings.shuffle_features:
            raise jaxpar.InputError("--shuffle-features would write about the wrong images. It is only for eval.")
        readers = split_readers(self.root, self.settings.encoding, or_images=True)
        split = Splits(self.root, readers, lambda split: split).last
        if self.settings.boxes:
            split = with_boxes(split, self.settings.boxes)
        with self._results(trainer, split, folder) as results:
            if jaxpar.cluster.rank() == 0:
                results.write(folder / "reports.jsonl")
                results.write_for_chexbert(folder / "chexbert")
            if missed := sum(len(results.missed(index)) for index in results.readable):
                cause = "regions weren't detected" if self.settings.regions else "boxes have no area inside their image"
                log.warning('%d of the requested %s. reports.jsonl lists them under "missed".', missed, cause)
            write_pages(folder, split, results.entry, results.synthetic)
        return {"examples": len(split), "skipped": len(results.skipped), "synthetic": results.synthetic}

    @contextlib.contextmanager
    def _results(self, trainer: jaxpar.Trainer, split: Split, folder: Path | None) -> Iterator[Results]:
        settings, vocabulary, similarity = self.settings, self.vocabulary, self.similarity
        most_tokens = settings.max_tokens - settings.as_original  # The original's limit counts the start token.
        search = jaxpar.lm.Search(
            (vocabulary.end_token,),
            most_tokens,
            settings.beams,
            slots=settings.slots,
            counts_start=settings.as_original,
        )
        names, images, drawn = self.facts["regions"], self._images(split), None
        picked = picked_places(settings.regions, names)
        describe = Describe(search, settings.shuffle_features, picked)
        # All that changes a result, and nothing else: a pass may continue on other devices, with other batches.
        shuffling = settings.shuffle_features and (settings.batch_size, settings.accumulate)
        recipe = [self._detector(names), settings.beams, most_tokens, settings.precision, settings.seed, shuffling]
        if picked:
            recipe.append(picked)
        if settings.boxes or settings.boxes_from_data:
            images = DrawnBoxes(images, names)
            drawn = [list(regions) for regions in images.drawn]
            recipe.append([[region.box for region in regions.values()] for regions in images.drawn])
        synthetic = self.facts["synthetic"] or split.synthetic
        if synthetic:
            log.info("The data is synthetic, so these results say nothing about real reports.")
        folder = None if settings.predicts_to_bucket else folder  # There, finished images wait in memory.
        with described(trainer, images, describe, folder, tuple(recipe)) as (arrays, skipped):
            size, unreadable = settings.image_size, frozenset(skipped)
            yield Results(split, arrays, unreadable, names, size, vocabulary, similarity, synthetic, picked, drawn)

    def _detector(self, names: list[str]) -> DetectorConfig:
        settings = self.settings
        return DetectorConfig(
            regions=len(names),
            image_size=settings.image_size,
            stride=settings.stride,
            anchor_sizes=tuple(map(float, settings.anchor_sizes)),
            anchor_ratios=tuple(map(float, settings.anchor_ratios)),
            train_proposals=settings.proposals[0],
            test_proposals=settings.proposals[1],
            proposal_samples=settings.proposal_samples,
            roi_size=settings.roi_size,
            width=settings.feature_width,
            torchvision_anchors=settings.as_original,
        )

    def _backbone(self, rngs: nnx.Rngs) -> ResNet:
        return resnet(self.facts["arch"], width=self.facts["width"], rngs=rngs)

    def _model(self, backbone: ResNet, gpt2: Gpt2 | None, names: list[str], rngs: nnx.Rngs) -> ReportModel:
        config = Gpt2Config(**self.facts["decoder"])
        if self.settings.max_tokens > config.positions:
            raise jaxpar.InputError(f"--max-tokens can be at most {config.positions}, the decoder's positions.")
        return ReportModel(backbone, gpt2 or Gpt2(config, rngs), self._detector(names), self.settings.channels, rngs)

    def _split(self, records: Any) -> Split:
        """`Splits` gives a plain sequence where it holds out part of a lone table."""
        return records if isinstance(records, Split) else Split(list(records), self.splits["train"].folder)

    def _images(self, split: Split) -> Images:
        return Images(split, self.settings.image_size, self.settings.channels)

    def _examples(self, records: Any) -> Examples:
        images = self._images(self._split(records))
        return Examples(images, self.facts["regions"], self.vocabulary, self.settings.max_tokens)
