"""`load` and `save`: a model from, and to, the folders of timm and transformers."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpar._errors import InputError, check_choice, check_count, shorten
from jaxpar.models._bert import Bert, load_bert
from jaxpar.models._config import Classes, Config, matches
from jaxpar.models._files import WEIGHT_FILES, Source, weights_of, write_weights
from jaxpar.models._gpt2 import Gpt2, load_gpt2
from jaxpar.models._resnet import ResNetClassifier
from jaxpar.models._resnet_files import load_resnet, resnet_files
from jaxpar.models._state_dicts import to_torch
from jaxpar.models._tokenizer import TOKENIZER_FILES, tokenizer_files, vocabulary_files
from jaxpar.storage import Location, PathLike, writing

_TRANSFORMERS: dict[str, Callable[..., Any]] = {"bert": load_bert, "distilbert": load_bert, "gpt2": load_gpt2}
_GENERATION = "generation_config.json"
# What a stored config says of its own files and head, and so not of the next ones.
_OUTDATED = "*dtype _name_or_path transformers_version id2label label2id *num_labels"
_OF_A_HEAD = " problem_type finetuning_task label_descriptions sbert_ce_*"


def load(
    source: PathLike | Mapping[str, np.ndarray],
    *,
    classes: Classes | None = None,
    rngs: nnx.Rngs | None = None,
    revision: str | None = None,
) -> Any:
    """A pretrained `ResNetClassifier`, `Bert` or `Gpt2`, in float32 and in eval mode.

    A setting or a tensor that jaxpar can't apply is refused by name. A head for another task is left out and named.

    Args:
        source: A hub name or a folder of timm or transformers. For a ResNet also a file, or a dict of its tensors.
        classes: A count or a list of names. The model gets a new head for them, unless its own has that many outputs
            or just those names.
        rngs: Draws the new head; by default `nnx.Rngs(0)`.
        revision: A branch, a tag or a commit on the hub. `OWNER/MODEL@REVISION` says the same.
    """
    rngs = nnx.Rngs(0) if rngs is None else rngs
    if isinstance(source, Mapping):
        model: Any = load_resnet(None, Config({}, ""), source, classes, rngs)
        model.eval()
        return model
    folder = Source(source, revision)
    stored, files = folder.config(), {}
    kind = stored.get("model_type", "resnet")
    if "format_version" in stored.values and folder.path and folder.path.is_dir():
        raise InputError(f"{folder} is a jaxpar run. Use jaxpar.load_weights(model, run).")
    if kind in _TRANSFORMERS:
        model, tensors = _TRANSFORMERS[kind](folder, stored, classes, rngs)
        files = tokenizer_files(folder) | folder.contents(_GENERATION)
    elif kind in ("resnet", "timm_wrapper"):
        model = load_resnet(folder, stored, tensors := weights_of(folder), classes, rngs)
    else:
        raise InputError(
            f"{folder} is a {kind} model, but jaxpar has ResNet, BERT, DistilBERT and GPT-2. For a model of your own, "
            "jaxpar.models.read_weights gives its tensors."
        )
    outdated = _OUTDATED if classes is None else _OUTDATED + _OF_A_HEAD
    config = json.dumps({key: value for key, value in stored.values.items() if not matches(key, outdated)})
    dtype = max(tensors.values(), key=np.size).dtype.name
    model.origin = dataclasses.replace(model.origin, config=config, files=tuple(files.items()), dtype=dtype)
    model.eval()
    return model


def save(
    model: Any,
    folder: PathLike,
    *,
    tokenizer: PathLike | None = None,
    layout: Literal["timm", "transformers"] | None = None,
    image_size: int | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a folder that transformers or timm loads, on a disk or in a bucket. Any one host may call it alone.

    The folder holds the weights in their own type with LoRA merged, the config with the class names, and the
    preprocessing, or the tokenizer with its chat template and the settings for generation.

    Args:
        model: A `ResNetClassifier`, `Bert` or `Gpt2`, such as `trainer.model`.
        tokenizer: The folder or hub name to copy the tokenizer from; by default, where the model was loaded from.
        layout: For a ResNet. By default the one that it was loaded from, else timm's if timm has such a network.
        image_size: For a ResNet, the side of its images. By default the one that it was trained at.
        overwrite: Whether to replace another model in that folder.
    """
    if not isinstance(model, ResNetClassifier | Bert | Gpt2):
        raise InputError(
            f"save takes a ResNetClassifier, a Bert or a Gpt2, not a {type(model).__name__}. If that holds one, pass "
            "it; for other layers, jaxpar.models.to_torch gives the tensors."
        )
    check_count("image_size", image_size, optional=True)
    if layout is not None:
        check_choice("layout", layout, ("timm", "transformers")[not isinstance(model, ResNetClassifier) :])
    if getattr(model, "head", None) is not None and len(model.classes) != model.head.out_features:  # type: ignore[union-attr]
        raise InputError("The model's head and its class names differ in number. Set model.classes to match.")
    files, config = dict(model.origin.files), json.loads(model.origin.config)
    if tokenizer is not None:
        vocabulary_files(source := Source(tokenizer))
        files = {name: files[name] for name in files if name == _GENERATION}
        files |= tokenizer_files(source) | source.contents(_GENERATION)
        of_tokens = "*_token_id tokenizer_class"
        config |= {key: value for key, value in source.config().values.items() if matches(key, of_tokens)}
    stale = {*TOKENIZER_FILES, _GENERATION} - set(files) if files else set()  # They would be read with the new ones.
    if isinstance(model, ResNetClassifier):
        layers, configs = resnet_files(model, layout, image_size)
    else:
        layers, configs = model, {"config.json": model.config_json(config)}
    tensors = _as_stored(to_torch(layers, dtype=None), model.origin.dtype)
    if "model_type" in configs["config.json"]:
        configs["config.json"]["dtype"] = jnp.result_type(*{x.dtype for x in tensors.values() if x.ndim}).name
    files |= {name: (json.dumps(config, indent=2) + "\n").encode() for name, config in configs.items()}
    _write(Location.of(folder), tensors, files, stale, overwrite)


def _as_stored(tensors: dict[str, np.ndarray], dtype: str) -> dict[str, np.ndarray]:
    """Gives weights back the narrower type that `load` widened, if that changes no value."""
    weights = {name: tensor for name, tensor in tensors.items() if tensor.ndim}
    if jnp.dtype(dtype).itemsize != 2 or not all(np.array_equal(x.astype(dtype), x) for x in weights.values()):
        return tensors
    return tensors | {name: x.astype(dtype) if x.itemsize > 2 else x for name, x in weights.items()}


def _write(
    folder: Location, tensors: dict[str, np.ndarray], files: dict[str, bytes], stale: set[str], overwrite: bool
) -> None:
    def differs(name: str, new: Path) -> bool:
        """The same files are no other model: a script may be run again, and several hosts may share the folder."""
        return not new.exists() or (folder / name).checksum() != Location.of(new).checksum()

    try:
        held = [name for name in folder.names() if name in (*WEIGHT_FILES, *files, *stale)]
        if "config.json" in held and b'"format_version"' in (folder / "config.json").read():
            raise InputError(f"{folder} is a jaxpar run, whose config.json would be lost. Save to a folder of its own.")
        with writing(folder, replace=True) as local:
            write_weights(local / "model.safetensors", tensors, metadata={"format": "pt"})
            for name, content in files.items():
                Location.of(local / name).write(content)
            if not overwrite and any(differs(name, local / name) for name in held):
                raise InputError(
                    f"{folder} holds another model ({shorten(held)}). Save to another folder, or pass overwrite=True."
                )
        for name in stale & set(held):
            (folder / name).delete()
    except OSError as error:
        raise InputError(f"Can't write to {folder}: {error.strerror}.") from None
