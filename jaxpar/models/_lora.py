"""LoRA adapters: adding them to a model, merging them, and PEFT's folders in both directions."""

import dataclasses
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpar._errors import InputError, check_choice, check_count, shorten
from jaxpar.models._blocks import summed_outer
from jaxpar.models._config import Config
from jaxpar.models._decoder import Decoder
from jaxpar.models._decoder_config import WITH_IMAGES
from jaxpar.models._files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source, weights_of
from jaxpar.models._state_dicts import with_lora

# Notes, settings of training, and settings that only count beside another that is refused.
_HARMLESS = """
    peft_version auto_mapping inference_mode lora_dropout fan_in_fan_out runtime_config
    megatron_core qalora_group_size ensure_weight_tying layers_pattern eva_config
"""


class Lora(nnx.LoRA):
    """A linear layer, plus the product of two thin matrices times `alpha / rank`. They start as PEFT's do."""

    def __init__(self, base: nnx.Linear, rank: int, alpha: float, rngs: nnx.Rngs) -> None:
        start = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
        super().__init__(base.in_features, rank, base.out_features, base_module=base, a_initializer=start, rngs=rngs)
        self.factor = alpha / rank

    def __call__(self, x: jax.Array, **_: Any) -> jax.Array:
        assert callable(self.base_module)
        y = self.base_module(x)
        first, second = (matrix[...].astype(y.dtype) for matrix in (self.lora_a, self.lora_b))
        return y + _through(x.astype(y.dtype), first * self.factor, second)


def _forward(x: jax.Array, first: jax.Array, second: jax.Array) -> tuple[jax.Array, Any]:
    return (thin := x @ first) @ second, (x, first, thin, second)


def _backward(kept: Any, of_result: jax.Array) -> tuple[jax.Array, ...]:
    x, first, thin, second = kept
    of_thin = of_result @ second.T
    # Left to choose, a GPU's compiler computes the adapters' gradients last, and keeps all layers' inputs until then.
    gradients = summed_outer(of_thin, x).T, summed_outer(thin, of_result)
    of_thin, gradients = jax.lax.optimization_barrier((of_thin, gradients))
    return of_thin @ first.T, *gradients


_through = jax.custom_vjp(lambda x, first, second: x @ first @ second)
_through.defvjp(_forward, _backward)


def _parts(model: nnx.Module, kind: type) -> list[tuple[Any, str, Any]]:
    """Each layer of this kind, after the module that holds it and its name there."""
    holders = [holder for _, holder in nnx.iter_modules(model)]
    return [(holder, name, x) for holder in holders for name, x in sorted(vars(holder).items()) if isinstance(x, kind)]


def lora(
    model: nnx.Module,
    rank: int,
    *,
    alpha: float | None = None,
    targets: str | Sequence[str] | None = None,
    rngs: nnx.Rngs | None = None,
) -> list[str]:
    """Adds adapters to a model in place, and returns what a trainer's `trainable` takes to train only them.

    Args:
        alpha: An adapter's output is multiplied by `alpha / rank`. By default that is 1.
        targets: The names of the linear layers that get one, such as ["q_proj", "v_proj"]. By default all do.
        rngs: Draws the adapters; by default `nnx.Rngs(0)`.
    """
    check_count("rank", rank)
    if not isinstance(model, nnx.Module):
        raise InputError(f"lora takes an NNX module, as jaxpar.models.load gives, not a {type(model).__name__}.")
    if alpha is not None and not 0 < alpha < math.inf:
        raise InputError(f"alpha must be above 0, not {alpha}.")
    if _parts(model, nnx.LoRA):
        raise InputError(
            "The model has adapters already. Go on training them with trainable=nnx.LoRAParam, or first fold them "
            "into its weights with jaxpar.lm.merge(model)."
        )
    layers, rngs = _parts(model, nnx.Linear), nnx.Rngs(0) if rngs is None else rngs
    names = list(dict.fromkeys(name for _, name, _ in layers))
    targets = names if targets in (None, "all-linear") else [targets] if isinstance(targets, str) else targets
    if not targets:
        raise InputError(f"There is no layer to adapt. The model's linear layers are: {shorten(names, 20)}.")
    for target in targets:
        check_choice("target", target, names)
    for holder, name, layer in layers:
        if name in targets:
            setattr(holder, name, Lora(layer, int(rank), alpha or rank, rngs))
    return ["*lora_a", "*lora_b"]


def without_adapters(model: Any) -> Any:
    """The model as it was before `lora`. It shares the weights, so a loss can call it at no cost in memory."""
    bare = jax.tree.map(lambda weight: weight, model)
    for holder, name, layer in _parts(bare, nnx.LoRA):
        setattr(holder, name, layer.base_module)
    return bare


def merge(model: Any) -> None:
    """Folds a model's adapters into its weights, in place. Those become float32, since 16 bits would round them off."""
    for holder, name, layer in _parts(model, nnx.LoRA):
        layer.base_module.kernel.set_value(with_lora(np.asarray(layer.base_module.kernel[...]), layer))
        setattr(holder, name, layer.base_module)
    if hasattr(model, "origin"):  # It is no longer the model that an adapter's folder could name as its base.
        model.origin = dataclasses.replace(model.origin, address=None)


def _linear_layers(model: Any, kind: str) -> Iterator[tuple[str, Any, str]]:
    """For each linear layer of the blocks: its name in this kind of transformers' model, its block, and its name."""
    if not isinstance(model, Decoder):
        raise InputError(
            f"jaxpar reads and writes PEFT's adapters for Llama, Mistral, Qwen and Gemma, not for a "
            f"{type(model).__name__}. Merge the adapter instead, as jaxpar.models.save and PEFT's merge_and_unload do."
        )
    holder = "model.language_model" if kind == WITH_IMAGES else "model"
    for number, block in enumerate(model.blocks):
        for name in (name for name in block.torch_layers() if name.endswith("_proj")):
            yield f"{holder}.layers.{number}.{name}", block, name.rpartition(".")[2]


def _keys(name: str) -> list[str]:
    return [f"base_model.model.{name}.lora_{letter}.weight" for letter in "AB"]


def adapter_files(model: Any, base: tuple[str, str | None], kind: str) -> tuple[dict[str, np.ndarray], bytes]:
    """The tensors of `adapter_model.safetensors`, and the content of `adapter_config.json`, for a `Source.address`."""
    layers = {name: getattr(block, own) for name, block, own in _linear_layers(model, kind)}
    adapted = {name: layer for name, layer in layers.items() if isinstance(layer, nnx.LoRA)}
    if not adapted:
        raise InputError("The model has no adapters. Add them with jaxpar.lm.lora, or use jaxpar.models.save.")
    ranks = {name: layer.lora_b.shape[0] for name, layer in adapted.items()}
    alphas = {name: round(getattr(layer, "factor", 1) * ranks[name], 12) for name, layer in adapted.items()}
    rank, alpha, short = *(next(iter(x.values())) for x in (ranks, alphas)), {x.rpartition(".")[2] for x in adapted}
    # An encoder of images has layers with the same short names.
    is_short_enough = len(adapted) == len(short) * len(model.blocks) and kind != WITH_IMAGES
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base[0],
        "revision": base[1],
        "target_modules": sorted(short if is_short_enough else adapted),
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "rank_pattern": {name: own for name, own in ranks.items() if own != rank},
        "alpha_pattern": {name: own for name, own in alphas.items() if own != alpha},
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    tensors = {
        key: np.asarray(matrix[...]).T
        for name, layer in adapted.items()
        for key, matrix in zip(_keys(name), (layer.lora_a, layer.lora_b), strict=True)
    }
    return tensors, (json.dumps(config, indent=2) + "\n").encode()


def load_adapter(model: Any, source: Source) -> None:
    """Adds the adapters that `source` holds. PEFT would only warn of a missing tensor; here it is an error."""
    stored, layers = source.config(ADAPTER_CONFIG), list(_linear_layers(model, model.origin.kind))
    stored.require(peft_type="LORA", bias="none")
    if stored.get("task_type", ""):
        stored.require(task_type="CAUSAL_LM")
    stored.require(use_dora=False, use_qalora=False, lora_bias=False)
    if stored.values.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        stored.require("It changed the weights of its base model. Merge it with PEFT.", init_lora_weights=True)
    power = 0.5 if stored.get("use_rslora", False) else 0
    sizes = {"rank": stored.get("r", 8), "alpha": stored.get("lora_alpha", 8.0)}
    patterns = {key: stored.get(f"{key}_pattern", {}) for key in sizes}
    read = "base_model_name_or_path revision init_lora_weights target_modules exclude_modules layers_to_transform"
    stored.refuse_rest(_HARMLESS, read)

    def size(key: str, name: str) -> Any:
        return next(
            (x for pattern, x in patterns[key].items() if re.fullmatch(rf"(.*\.)?({pattern})", name)), sizes[key]
        )

    file = source.find(ADAPTER_WEIGHTS) or source.find("adapter_model.bin")
    if file is None:
        raise source.lacks(ADAPTER_WEIGHTS, "Give the whole folder that PEFT wrote.")
    tensors, adapters = weights_of(Source(file)), []
    for name, block, own in (layer for layer in layers if _is_target(stored, layer[0])):
        base, rank = getattr(block, own), size("rank", name)
        adapter = nnx.eval_shape(lambda: Lora(base, rank, size("alpha", name) * rank**power, nnx.Rngs(0)))  # noqa: B023
        adapter.base_module = base
        for key, matrix in zip(_keys(name), (adapter.lora_a, adapter.lora_b), strict=True):
            if (found := tensors.pop(key, None)) is None or found.T.shape != matrix.shape:
                raise InputError(
                    f"{source} has no {key} of shape {list(matrix.shape[::-1])}, which its {ADAPTER_CONFIG} and its "
                    "base model call for. Give the model that it was trained on."
                )
            matrix.set_value(jnp.asarray(found.T, jnp.float32))
        adapters.append((block, own, adapter))
    if tensors:
        raise InputError(f"jaxpar can't apply {shorten(tensors, 3)} in {source}. Merge that adapter with PEFT.")
    for block, own, adapter in adapters:
        setattr(block, own, adapter)


def _is_target(stored: Config, name: str) -> bool:
    """PEFT's rule: a text is a regular expression for whole names, and a list holds their endings."""

    def is_among(given: Any) -> bool:
        if isinstance(given, str):
            return given == "all-linear" or bool(re.fullmatch(given, name))
        return any(f".{name}".endswith(f".{ending}") for ending in given or ())

    layers = stored.values.get("layers_to_transform")
    is_in_layers = layers in (None, []) or int(name.split(".")[-3]) in np.ravel(layers)
    wanted, unwanted = (is_among(stored.values.get(f"{key}_modules")) for key in ("target", "exclude"))
    return wanted and is_in_layers and not unwanted
