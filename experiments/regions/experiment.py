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
from experiments.regions.language.search import Search
from experiments.regions.language.vocabulary import Vocabulary, learn_merges
from experiments.regions.loss import report_loss
from experiments.regions.model import ReportModel
from experiments.regions.page import write_pages
from experiments.regions.results import Results
from experiments.regions.scoring.original import OriginalScores
from experiments.regions.scoring.text import TextMetrics
from experiments.regions.settings import REQUESTS, RegionsSettings
from experiments.regions.stages import Plateau, Stages
from experiments.shared.experiment import Experiment, RunLength
from experiments.shared.layers import resnet
from experiments.shared.resnet_weights import ResNetWeights
from experiments.shared.settings import flag
from experiments.shared.splits import Splits
from experiments.shared.vision import MOST_WORKERS
from jaxpar.models import Gpt2, Gpt2Config, ResNet, load, load_tokenizer

log = logging.getLogger("jaxpar.experiments")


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
        decoder = self.facts["decoder"]
        vocabulary = Vocabulary(load_tokenizer(str(self.settings.weights)), decoder["end_token"])
        if max(len(vocabulary), decoder["end_token"] + 1) > decoder["vocabulary"]:
            raise jaxpar.InputError(
                f"The tokenizer or end token of {self.settings.weights} doesn't fit the decoder's "
                f"{decoder['vocabulary']} tokens. Give a model's own tokenizer and config.json with it."
            )
        return vocabulary

    @cached_property
    def backbone_weights(self) -> ResNetWeights | None:
        return ResNetWeights(self.settings.backbone_weights) if self.settings.backbone_weights else None

    @cached_property
    def similarity(self) -> BertScore | None:
        return BertScore(self.settings.similarity_weights) if self.settings.similarity_weights else None

    def find_facts(self) -> dict[str, Any]:
        settings, backbone, unsplit = self.settings, self.backbone_weights, self.splits.facts()
        train = self._split(self.splits.train())
        names = region_names(self.splits["train"])
        require_labels(train, names)
        if settings.weights:
            merges, decoder = None, Gpt2Config.read(settings.weights)
        else:
            log.info("Learning a decoder from scratch. The published recipe has --weights healx/gpt-2-pubmed-medium.")
            merges = learn_merges(region.sentence for record in train.records for region in record.in_order(names))
            vocabulary, (layers, width, heads) = Vocabulary.from_merges(merges), settings.decoder
            decoder = Gpt2Config(
                len(vocabulary), vocabulary.end_token, settings.max_tokens, layers, width, heads, 4 * width
            )
        return {
            "regions": names,
            "synthetic": train.synthetic,
            "arch": settings.arch or (backbone.arch if backbone else "resnet50"),
            "width": settings.width or (backbone.width if backbone else 64),
            "decoder": dataclasses.asdict(decoder),
            "merges": merges,
            **unsplit,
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
        return self._model(self._backbone(rngs), None, rngs)

    def initial_model(self, rngs: nnx.Rngs) -> ReportModel:
        backbone = self._backbone(rngs)
        if self.backbone_weights:
            self.backbone_weights.fill(backbone)
        return self._model(backbone, load(self.settings.weights) if self.settings.weights else None, rngs)

    def loss(self, model: ReportModel, batch: dict[str, jax.Array], ctx: jaxpar.Context) -> Any:
        return report_loss(model, batch, ctx, self.stages)

    def optimizer(self, length: RunLength) -> optax.GradientTransformation:
        self.stages = Stages.of_run(self.settings, length.steps)
        self.stages.announce()
        return self.stages.optimizer(self.settings, length.steps)

    def trainer_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"callbacks": [Plateau(self.stages)] if self.settings.schedule == "plateau" else []}
        if self.facts["merges"] is None:
            options["trainable"] = lambda path, _: path[:2] != ("writer", "gpt2")
        return options

    def evaluate(self, trainer: jaxpar.Trainer, data: tuple[Split, TextMetrics, OriginalScores]) -> dict[str, float]:
        settings, (split, text_metrics, original) = self.settings, data
        beside_run = settings.out and f"{Path(settings.out).expanduser().resolve()}-predictions"
        folder = settings.predictions or beside_run
        with self._results(trainer, split, Path(folder).expanduser() if folder else None) as results:
            metrics = results.metrics(text_metrics, original)
            if settings.predictions and jaxpar.cluster.rank() == 0:
                results.write_for_chexbert(Path(settings.predictions).expanduser() / "chexbert")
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
        search = Search(vocabulary.end_token, settings.beams, settings.max_tokens, settings.slots)
        names, images, drawn = self.facts["regions"], self._images(split), None
        picked = picked_places(settings.regions, names)
        describe = Describe(search, settings.shuffle_features, picked)
        # All that changes a result, and nothing else: a pass may continue on other devices, with other batches.
        shuffling = settings.shuffle_features and (settings.batch_size, settings.accumulate)
        recipe = [self._detector, settings.beams, settings.max_tokens, settings.precision, settings.seed, shuffling]
        if picked:
            recipe.append(picked)
        if settings.boxes or settings.boxes_from_data:
            images = DrawnBoxes(images, names)
            drawn = [list(regions) for regions in images.drawn]
            recipe.append([[region.box for region in regions.values()] for regions in images.drawn])
        synthetic = self.facts["synthetic"] or split.synthetic
        if synthetic:
            log.info("The data is synthetic, so these results say nothing about real reports.")
        with described(trainer, images, describe, folder, tuple(recipe)) as (arrays, skipped):
            size, unreadable = settings.image_size, frozenset(skipped)
            yield Results(split, arrays, unreadable, names, size, vocabulary, similarity, synthetic, picked, drawn)

    @property
    def _detector(self) -> DetectorConfig:
        settings = self.settings
        return DetectorConfig(
            regions=len(self.facts["regions"]),
            image_size=settings.image_size,
            stride=settings.stride,
            anchor_sizes=tuple(map(float, settings.anchor_sizes)),
            anchor_ratios=tuple(map(float, settings.anchor_ratios)),
            train_proposals=settings.proposals[0],
            test_proposals=settings.proposals[1],
            proposal_samples=settings.proposal_samples,
            roi_size=settings.roi_size,
            width=settings.feature_width,
        )

    def _backbone(self, rngs: nnx.Rngs) -> ResNet:
        return resnet(self.facts["arch"], width=self.facts["width"], rngs=rngs)

    def _model(self, backbone: ResNet, gpt2: Gpt2 | None, rngs: nnx.Rngs) -> ReportModel:
        config = Gpt2Config(**self.facts["decoder"])
        if self.settings.max_tokens > config.positions:
            raise jaxpar.InputError(f"--max-tokens can be at most {config.positions}, the decoder's positions.")
        return ReportModel(backbone, gpt2 or Gpt2(config, rngs), self._detector, self.settings.channels, rngs)

    def _split(self, records: Any) -> Split:
        """`Splits` gives a plain sequence where it holds out part of a lone table."""
        return records if isinstance(records, Split) else Split(list(records), self.splits["train"].folder)

    def _images(self, split: Split) -> Images:
        return Images(split, self.settings.image_size, self.settings.channels)

    def _examples(self, records: Any) -> Examples:
        images = self._images(self._split(records))
        return Examples(images, self.facts["regions"], self.vocabulary, self.settings.max_tokens)
