"""`load` and `save`: a model from, and to, the folders of timm and transformers."""

import json
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
from flax import nnx

from jaxpar._errors import InputError, check_choice
from jaxpar.models._bert import Bert
from jaxpar.models._gpt2 import Gpt2
from jaxpar.models._heads import Classes
from jaxpar.models._resnet import ResNetClassifier
from jaxpar.models._resnet_files import load_resnet, resnet_files
from jaxpar.models._source import Origin, Source
from jaxpar.models._state_dicts import to_torch
from jaxpar.models._tokenizer import TOKENIZER_FILES, no_tokenizer, tokenizer_files
from jaxpar.models._transformer_files import config_json, load_bert, load_gpt2
from jaxpar.models._weights import weights_of, write_weights
from jaxpar.storage import Location, PathLike, writing

_TRANSFORMERS: dict[str, Callable[..., Any]] = {"bert": load_bert, "distilbert": load_bert, "gpt2": load_gpt2}
# What a stored config says of its own head and files, and so not of the next ones.
_OUTDATED = (
    "id2label",
    "label2id",
    "num_labels",
    "_num_labels",
    "torch_dtype",
    "_name_or_path",
    "transformers_version",
)


def load(
    source: PathLike | Mapping[str, np.ndarray],
    *,
    classes: Classes | None = None,
    rngs: nnx.Rngs | None = None,
    revision: str | None = None,
) -> Any:
    """A pretrained `ResNetClassifier`, `Bert` or `Gpt2`, in float32 and in eval mode.

    Args:
        source: A hub name or a folder of timm or transformers. For a ResNet also a file, or a dict of its tensors.
        classes: A count or a list of names. The model gets a new head for them, unless its own has that many outputs
            or just those names.
        rngs: Draws the new head; by default `nnx.Rngs(0)`.
        revision: A branch, a tag or a commit on the hub. `OWNER/MODEL@REVISION` says the same.
    """
    rngs = nnx.Rngs(0) if rngs is None else rngs
    if isinstance(source, Mapping):
        model = load_resnet(None, source, classes, rngs, "the state dict")
    else:
        model = _load_files(Source(source, revision), classes, rngs)
    model.eval()
    return model


def _load_files(source: Source, classes: Classes | None, rngs: nnx.Rngs) -> Any:
    stored = source.config()
    if "format_version" in stored.values and source.path and source.path.is_dir():
        raise InputError(f"{source} is a jaxpar run. Use jaxpar.load_weights(model, run).")
    kind = stored.get("model_type", "resnet")
    if kind in ("resnet", "timm_wrapper"):
        return load_resnet(source, weights_of(source), classes, rngs, source)
    if kind not in _TRANSFORMERS:
        raise InputError(
            f"{source} is a {kind} model, but jaxpar has ResNet, BERT, DistilBERT and GPT-2. For a model of your own, "
            "jaxpar.models.read_weights gives its tensors."
        )
    model = _TRANSFORMERS[kind](stored, weights_of(source), classes, rngs, source)
    outdated = _OUTDATED if classes is None else (*_OUTDATED, "problem_type", "finetuning_task")
    kept = {key: value for key, value in stored.values.items() if key not in outdated}
    model.origin = Origin(json.dumps(kept), tokenizer_files(source))
    return model


def save(
    model: Any,
    folder: PathLike,
    *,
    tokenizer: PathLike | None = None,
    layout: Literal["timm", "transformers"] | None = None,
) -> None:
    """Writes a folder that transformers or timm loads, and `load` too. A model that is already there is replaced.

    It holds the weights in float32 with LoRA merged, the config with the class names, and the tokenizer or the
    preprocessing. Any one host may call it alone.

    Args:
        model: A `ResNetClassifier`, `Bert` or `Gpt2`, such as `trainer.model`.
        tokenizer: The folder or hub name to copy the tokenizer from; by default, where the model was loaded from.
        layout: For a ResNet. By default the one that it was loaded from, else timm's if timm has such a network.
    """
    if not isinstance(model, ResNetClassifier | Bert | Gpt2):
        raise InputError(
            f"save takes a ResNetClassifier, a Bert or a Gpt2, not a {type(model).__name__}. If that holds one, pass "
            "it; for other layers, jaxpar.models.to_torch gives the tensors."
        )
    if layout is not None:
        check_choice("layout", layout, ("timm", "transformers")[not isinstance(model, ResNetClassifier) :])
    if getattr(model, "head", None) is not None and len(model.classes) != model.head.out_features:  # type: ignore[union-attr]
        raise InputError("The model's head and its class names differ in number. Set model.classes to match.")
    files = model.origin.tokenizer_files
    if tokenizer is not None and not (files := tokenizer_files(source := Source(tokenizer))):
        raise no_tokenizer(source)
    if isinstance(model, ResNetClassifier):
        tensors, configs = resnet_files(model, layout)
    else:
        config = json.loads(model.origin.config) | config_json(model) | {"dtype": "float32"}
        tensors, configs = to_torch(model), {"config.json": config}
    texts = {name: (json.dumps(config, indent=2) + "\n").encode() for name, config in configs.items()}
    _write(folder, tensors, dict(files) | texts, stale=TOKENIZER_FILES if files else ())


def _write(folder: PathLike, tensors: dict[str, np.ndarray], files: dict[str, bytes], stale: tuple[str, ...]) -> None:
    """Every file is whole before the first gets its name, so a full disk leaves an earlier model as it was."""
    target = Location.of(folder)
    if (target / "config.json").exists() and b'"format_version"' in (target / "config.json").read():
        raise InputError(f"{folder} is a jaxpar run, whose config.json would be lost. Save to a folder of its own.")
    try:
        with writing(target, replace=True) as local:
            write_weights(local / "model.safetensors", tensors, metadata={"format": "pt"})
            for name, content in files.items():
                (local / name).write_bytes(content)
        for name in set(stale) - set(files):
            (target / name).delete()
    except OSError as error:
        raise InputError(f"Can't write to {folder}: {error.strerror}.") from None
