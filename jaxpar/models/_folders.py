"""`load` and `save`: a model from, and to, the folders of timm, transformers and PEFT."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxpar._errors import InputError, check_choice, check_count, shorten
from jaxpar._host import release_pages
from jaxpar.models._bert import Bert, load_bert
from jaxpar.models._config import Classes, Config, matches
from jaxpar.models._decoder import Decoder, load_decoder
from jaxpar.models._decoder_config import FAMILIES, WITH_IMAGES, text_part
from jaxpar.models._files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WEIGHT_FILES, Source, weights_of, write_weights
from jaxpar.models._gpt2 import Gpt2, load_gpt2
from jaxpar.models._language import require_language_model
from jaxpar.models._lora import adapter_files, load_adapter
from jaxpar.models._resnet import ResNetClassifier
from jaxpar.models._resnet_files import load_resnet, resnet_files
from jaxpar.models._state_dicts import one_by_one, to_torch
from jaxpar.models._tokenizer import TOKENIZER_FILES, tokenizer_files, vocabulary_files
from jaxpar.storage import Location, PathLike, writing

_TRANSFORMERS: dict[str, Callable[..., Any]] = {"bert": load_bert, "distilbert": load_bert, "gpt2": load_gpt2}
_TRANSFORMERS |= dict.fromkeys((*FAMILIES, WITH_IMAGES), load_decoder)
_TYPES = ("float32", "bfloat16", "float16")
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
    dtype: DTypeLike | None = None,
    base: PathLike | None = None,
) -> Any:
    """A pretrained `Decoder`, `ResNetClassifier`, `Bert` or `Gpt2`, in eval mode.

    A setting or a tensor that jaxpar can't apply is refused by name. A head for another task is left out and named.

    Args:
        source: A hub name or a folder of timm, transformers or PEFT. For a ResNet also a file, or a dict of tensors.
        classes: A count or a list of names. The model gets a new head for them, unless its own has that many outputs
            or just those names.
        rngs: Draws the new head; by default `nnx.Rngs(0)`.
        revision: A branch, a tag or a commit on the hub. `OWNER/MODEL@REVISION` says the same.
        dtype: The type that the weights are kept in. By default a `Decoder`'s keep the type of their files, and are
            read only when they go to the devices. The other models' are float32.
        base: For an adapter's folder, the model that it belongs to; by default the one that the folder names.
    """
    rngs, name = nnx.Rngs(0) if rngs is None else rngs, _type_name(dtype)
    if isinstance(source, Mapping):
        model: Any = load_resnet(None, Config({}, ""), source, classes, rngs)
        return _ready(model, name)
    folder = Source(source, revision)
    stored = folder.config()
    may_be_adapter = folder.path.is_dir() if folder.path else not stored.values
    if not (may_be_adapter and folder.find(ADAPTER_CONFIG)):
        if base is not None:
            raise InputError(f"{folder} has no {ADAPTER_CONFIG}, so it is no adapter. Leave base out.")
        return _ready(_whole_model(folder, stored, classes, rngs), name)
    whole = folder.or_base("config.json") if base is None else Source(base)
    model = _ready(_whole_model(whole, whole.config_of(*_TRANSFORMERS), classes, rngs), name)
    load_adapter(model, folder)
    if files := tokenizer_files(folder):  # Training may have given it a chat template.
        files |= whole.contents(_GENERATION) | folder.contents(_GENERATION)
        model.origin = dataclasses.replace(model.origin, files=tuple(files.items()))
    return model


def _type_name(dtype: DTypeLike | None) -> str | None:
    name = dtype if dtype is None or isinstance(dtype, str) else jnp.dtype(dtype).name
    if name is not None:
        check_choice("dtype", name, _TYPES)
    return name


def _ready(model: Any, dtype: str | None) -> Any:
    for _, weight in nnx.to_flat_state(nnx.state(model, nnx.Param)) if dtype else ():
        if weight.dtype != dtype:
            stored = weight.get_value()
            weight.set_value(jnp.asarray(stored.astype(dtype)))
            release_pages(stored)
    model.eval()
    return model


def _whole_model(folder: Source, stored: Config, classes: Classes | None, rngs: nnx.Rngs) -> Any:
    files: dict[str, bytes] = {}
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
            f"{folder} is a {kind} model, but jaxpar has resnet, {', '.join(_TRANSFORMERS)}. For a model of your own, "
            "jaxpar.models.read_weights gives its tensors."
        )
    outdated = _OUTDATED if classes is None else _OUTDATED + _OF_A_HEAD
    config = json.dumps({key: value for key, value in text_part(stored).values.items() if not matches(key, outdated)})
    dtype = max(tensors.values(), key=np.size).dtype.name
    kept = {"config": config, "files": tuple(files.items()), "dtype": dtype, "address": folder.address}
    model.origin = dataclasses.replace(model.origin, kind=kind, **kept)
    return model


def save(
    model: Any,
    folder: PathLike,
    *,
    tokenizer: PathLike | None = None,
    layout: Literal["timm", "transformers"] | None = None,
    image_size: int | None = None,
    dtype: DTypeLike | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a folder that transformers or timm loads, on a disk or in a bucket. Any one host may call it alone.

    The folder holds the weights in their own type with LoRA merged, the config with the class names, and the
    preprocessing, or the tokenizer with its chat template and the settings for generation.

    Args:
        model: A `Decoder`, `ResNetClassifier`, `Bert` or `Gpt2`, such as `trainer.model`.
        tokenizer: The folder or hub name to copy the tokenizer from; by default, where the model was loaded from.
        layout: For a ResNet. By default the one that it was loaded from, else timm's if timm has such a network.
        image_size: For a ResNet, the side of its images. By default the one that it was trained at.
        dtype: The type to round the weights to. By default none is rounded, so merged ones are float32.
        overwrite: Whether to replace another model in that folder.
    """
    if not isinstance(model, ResNetClassifier | Bert | Gpt2 | Decoder):
        raise InputError(
            f"save takes a Decoder, a ResNetClassifier, a Bert or a Gpt2, not a {type(model).__name__}. If that holds "
            "one, pass it; for other layers, jaxpar.models.to_torch gives the tensors."
        )
    check_count("image_size", image_size, optional=True)
    if layout is not None:
        check_choice("layout", layout, ("timm", "transformers")[not isinstance(model, ResNetClassifier) :])
    if getattr(model, "head", None) is not None and len(model.classes) != model.head.out_features:  # type: ignore[union-attr]
        raise InputError("The model's head and its class names differ in number. Set model.classes to match.")
    files, config = dict(model.origin.files), json.loads(model.origin.config)
    if tokenizer is not None:
        vocabulary_files(source := Source(tokenizer).or_base("tokenizer_config.json"))
        files = {name: files[name] for name in files if name == _GENERATION}
        files |= tokenizer_files(source) | source.contents(_GENERATION)
        of_tokens = "*_token_id tokenizer_class"
        config |= {key: value for key, value in source.config().values.items() if matches(key, of_tokens)}
    stale = {*TOKENIZER_FILES, _GENERATION} - set(files) if files else set()  # They would be read with the new ones.
    if isinstance(model, ResNetClassifier):
        layers, configs = resnet_files(model, layout, image_size)
    else:
        layers, configs = model, {"config.json": model.config_json(config)}
    if isinstance(model, Decoder):
        tensors, values = one_by_one(layers, _type_name(dtype))
    else:
        tensors, values = to_torch(layers, _type_name(dtype)), None
        tensors = tensors if dtype else _as_stored(tensors, model.origin.dtype)
    if "model_type" in configs["config.json"]:
        configs["config.json"]["dtype"] = jnp.result_type(*{x.dtype for x in tensors.values() if x.ndim}).name
    files |= {name: (json.dumps(config, indent=2) + "\n").encode() for name, config in configs.items()}
    weights = functools.partial(write_weights, tensors=tensors, values=values)
    _write(Location.of(folder), WEIGHT_FILES[0], weights, files, stale | {ADAPTER_CONFIG, ADAPTER_WEIGHTS}, overwrite)


def save_adapter(model: Any, folder: PathLike, *, base: PathLike | None = None, overwrite: bool = False) -> None:
    """Writes a decoder's adapters and its tokenizer as a folder that PEFT loads. Any one host may call it alone.

    Args:
        base: The folder or hub name of the model under the adapters; by default, where it was loaded from.
        overwrite: Whether to replace another adapter in that folder.
    """
    require_language_model(model, "save_adapter")
    whole = None if base is None else Source(base)
    if not (address := whole.address if whole else model.origin.address) or (whole and whole.find(ADAPTER_CONFIG)):
        raise InputError(
            "No folder holds the weights under these adapters. Write them with jaxpar.models.save("
            "jaxpar.lm.without_adapters(model), folder), and give that folder as base=."
        )
    kind = whole.config().get("model_type", "") if whole else model.origin.kind
    tensors, config = adapter_files(model, address, kind)
    files = tokenizer_files(whole) if whole else dict(model.origin.files)
    location = Location.of(folder)
    if any((location / name).exists() for name in WEIGHT_FILES):
        raise InputError(f"{folder} holds a whole model, which an adapter would change. Save to a folder of its own.")
    weights = functools.partial(write_weights, tensors=tensors)
    _write(location, ADAPTER_WEIGHTS, weights, files | {ADAPTER_CONFIG: config}, set(), overwrite)


def _as_stored(tensors: dict[str, np.ndarray], dtype: str) -> dict[str, np.ndarray]:
    """Gives weights back the narrower type that `load` widened, if that changes no value."""
    weights = {name: tensor for name, tensor in tensors.items() if tensor.ndim}
    if jnp.dtype(dtype).itemsize != 2 or not all(np.array_equal(x.astype(dtype), x) for x in weights.values()):
        return tensors
    return tensors | {name: x.astype(dtype) if x.itemsize > 2 else x for name, x in weights.items()}


def _write(
    folder: Location, file: str, weights: Callable[..., None], files: dict[str, bytes], stale: set[str], overwrite: bool
) -> None:
    def differs(name: str, new: Path) -> bool:
        """The same files are no other model: a script may be run again, and several hosts may share the folder."""
        return not new.exists() or (folder / name).checksum() != Location.of(new).checksum()

    try:
        held = [name for name in folder.names() if name in (file, *WEIGHT_FILES, *files, *stale)]
        if (folder / "config.json").exists() and b'"format_version"' in (folder / "config.json").read():
            raise InputError(f"{folder} is a jaxpar run, whose config.json would be lost. Save to a folder of its own.")
        with writing(folder, replace=True) as local:
            weights(local / file, metadata={"format": "pt"})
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
