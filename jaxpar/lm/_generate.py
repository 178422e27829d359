"""`generate`: from lists of tokens to lists of tokens, by way of a `Search` in a predict step."""

import functools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax

from jaxpar._errors import InputError, check_count, check_seed
from jaxpar._trees import fingerprint
from jaxpar.cluster import agree, require_joined
from jaxpar.exact import Exact
from jaxpar.lm._search import Search, Starts
from jaxpar.models import LanguageModel, require_language_model, token_ids
from jaxpar.parallel import Layout
from jaxpar.steps import Context, StepDescription, StepOptions, Steps
from jaxpar.trainer import Engine, Pass, Room, Tolerance, Trainer, engine_of, first_state, first_steps, limit_of

_PROMPTS_ON_A_DEVICE = 32
_SHORTEST_SPLIT = 256  # Below this width, a second compilation costs more than the padding that it saves.


def end_tokens(model: LanguageModel) -> tuple[int, ...]:
    """The ids that end this model's texts: those of its generation_config.json, or else those of its config.json."""
    settings = json.loads(dict(model.origin.files).get("generation_config.json", "{}"))
    return token_ids(settings.get("eos_token_id")) or model.outline.end_tokens


def generate(
    model: LanguageModel | Trainer,
    prompts: Sequence[Sequence[int]],
    *,
    max_tokens: int,
    temperature: float = 0,
    seed: int = 0,
    top_k: int | None = None,
    top_p: float = 1.0,
    beams: int = 1,
    stop: int | Sequence[int] | None = None,
    batch_size: int | None = None,
    devices: int | Sequence[Any] | None = None,
    strategy: str = "auto",
    fsdp_group: int | None = None,
    precision: str = "float32",
    matmul_precision: str | None = None,
    exact: Exact | None = None,
) -> list[list[int]]:
    """The new tokens of each prompt, in order. A text that has stopped ends with its stop token.

    A prompt's draws depend on `seed` and on its place in the list, and not on the batches or the devices. With several
    hosts, all must call it with the same prompts, and all get the whole result.

    Args:
        model: A language model, or a trainer of one. A trainer generates with its present weights, where they are.
        prompts: Lists of token ids, of any lengths.
        max_tokens: The most new tokens for a prompt.
        temperature: 0 takes the likeliest token each time. Above 0, it divides the logits, and tokens are drawn.
        top_k: Draws only from so many of the likeliest tokens.
        top_p: Draws only from the likeliest tokens that have this probability together.
        beams: Searches with so many beams for the text whose tokens are likeliest on average.
        stop: The ids that end a text. By default they are `end_tokens(model)`.
        batch_size: How many prompts are continued at a time. By default it is 32 for each device.
        devices: This and the further arguments are those of `Trainer`. A trainer uses its own.
    """
    check_seed(seed)
    check_count("batch_size", batch_size, optional=True)
    given = {"strategy": strategy, "fsdp_group": fsdp_group, "precision": precision, "exact": exact}
    given["matmul_precision"] = matmul_precision
    if isinstance(model, Trainer):
        if devices is not None or any(value != getattr(StepOptions, name) for name, value in given.items()):
            raise InputError("A trainer generates with its own devices and options. Leave them out, or pass its model.")
        engine = engine_of(model)
        model = engine.steps.forward.description.architecture.ordinary(engine.state.weights)
    else:
        engine = None
    require_language_model(model, "generate")
    assert isinstance(model, LanguageModel)
    ends = end_tokens(model) if stop is None else _ids(np.ravel(stop), "stop", model).tolist()
    search = Search(tuple(ends), max_tokens, beams, float(temperature), top_k, float(top_p))
    rows = [_prompt(prompt, number, model, max_tokens) for number, prompt in enumerate(prompts)]
    require_joined()
    agree({"prompts": fingerprint(rows), "settings of generate": repr(search)})
    if not rows:
        return []
    engine = engine or _engine_for(model, devices, given)
    layout, state = engine.placement.layout, engine.steps.for_evaluation(engine.state)
    texts: dict[int, list[int]] = {}
    for places, data in _groups(rows, seed, model.outline.limit):
        size = _batch_size(len(places), batch_size, layout)
        tokens, lengths = Pass(engine, data, size, None, None).predict(state, _continuing(search))
        texts |= {place: text[:length].tolist() for place, text, length in zip(places, tokens, lengths, strict=True)}
    return [texts[place] for place in range(len(rows))]


def steps_of_generate(
    model: LanguageModel,
    layout: Layout,
    prompts: Sequence[Sequence[int]],
    *,
    max_tokens: int,
    beams: int = 1,
    batch_size: int | None = None,
) -> Iterator[tuple[Callable[..., Any], dict[str, np.ndarray], int]]:
    """For `plan`: the predict function, the data and the batch size of each step that `generate` would compile."""
    require_language_model(model, "generate")
    check_count("batch_size", batch_size, optional=True)
    search = Search(end_tokens(model), max_tokens, beams, 0.0, None, 1.0)
    rows = [_prompt(prompt, number, model, max_tokens) for number, prompt in enumerate(prompts)]
    for places, data in _groups(rows, 0, model.outline.limit):
        yield _continuing(search), data, _batch_size(len(places), batch_size, layout)


def _batch_size(prompts: int, most: int | None, layout: Layout) -> int:
    """Shares the prompts evenly among the fewest batches."""
    most = most or _PROMPTS_ON_A_DEVICE * (layout.lanes or layout.devices)
    return math.ceil(prompts / math.ceil(prompts / most))


def _ids(given: Any, what: str, model: LanguageModel) -> np.ndarray:
    ids, vocabulary = np.asarray(given), model.output.embedding.shape[0]
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(
            f"{what} must be a list of token ids, not {given!r:.60}. Tokenise a text with jaxpar.models."
            "load_tokenizer(name).encode(text).ids, or a conversation with jaxpar.lm.chat(name).prompt(messages)."
        )
    if ids.size and not 0 <= ids.min() <= ids.max() < vocabulary:
        raise InputError(f"{what} has ids from {ids.min()} to {ids.max()}, but the model's end at {vocabulary - 1}.")
    return ids.astype(np.int32)


def _prompt(prompt: Any, number: int, model: LanguageModel, max_tokens: int) -> np.ndarray:
    if not len(ids := _ids(prompt, f"Prompt {number}", model)):
        raise InputError(f"Prompt {number} is empty. Give it at least the token that starts a text.")
    if (limit := model.outline.limit) and len(ids) + max_tokens - 1 > limit:
        raise InputError(
            f"Prompt {number} has {len(ids)} tokens and max_tokens is {max_tokens}, but the model reads at most "
            f"{limit}. Cut the prompt, or lower max_tokens."
        )
    return ids


def _groups(rows: list[np.ndarray], seed: int, limit: int | None) -> Iterator[tuple[list[int], dict[str, np.ndarray]]]:
    """Yields the places of prompts that share a padded width, and their data. Each width is one compilation."""
    left = sorted(range(len(rows)), key=lambda place: -len(rows[place]))
    while left:
        step = max(2 ** (len(rows[left[0]]).bit_length() - 3), 8)
        width = step * math.ceil(len(rows[left[0]]) / step)
        width = min(width, limit or width)
        places = [place for place in left if width < _SHORTEST_SPLIT or 4 * len(rows[place]) > width]
        data = {
            "tokens": np.stack([np.pad(rows[place], (0, width - len(rows[place]))) for place in places]),
            "length": np.array([len(rows[place]) for place in places], np.int32),
            "key": np.array([(seed, place) for place in places], np.uint32),
        }
        yield places, data
        left = left[len(places) :]


@functools.cache  # A trainer compiles once for each function.
def _continuing(search: Search) -> Callable[..., Any]:
    def continued(model: LanguageModel, batch: dict[str, jax.Array], ctx: Context) -> tuple[jax.Array, jax.Array]:
        keys = jax.vmap(lambda pair: jax.random.fold_in(jax.random.key(pair[0], impl="threefry2x32"), pair[1]))
        return search(model, Starts.after(model, batch["tokens"], batch["length"] * ctx.valid, keys(batch["key"])))[:2]

    return continued


@dataclass(frozen=True)
class _Setup:
    """All that the steps of a model depend on, without its weights."""

    structure: Any
    shapes: tuple[jax.ShapeDtypeStruct, ...]
    devices: int | tuple[Any, ...] | None
    options: tuple[tuple[str, Any], ...]


def _engine_for(model: LanguageModel, devices: Any, options: dict[str, Any]) -> Engine:
    leaves, structure = jax.tree.flatten(model)
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    steps = _steps(_Setup(structure, shapes, tuple(devices) if np.ndim(devices) else devices, tuple(options.items())))
    description = steps.forward.description
    # Nothing donates this state, so it may share the model's arrays.
    state = first_state(steps, description.architecture.weights_of(model), description.options, owned=True)
    return Engine(steps, state, Room(description, None), Tolerance(), None, quiet=True)


@functools.lru_cache(maxsize=4)  # So that the next call, also with other weights, compiles nothing.
def _steps(setup: _Setup) -> Steps:
    model = jax.tree.unflatten(setup.structure, setup.shapes)
    options = StepOptions(batch_size=1, trainable=[], **dict(setup.options))
    description, placement = (
        StepDescription.of(model, optax.identity(), _no_loss, options),
        options.placement(setup.devices),
    )
    return first_steps(description, placement, description.architecture.weights_of(model), limit_of(options, placement))


def _no_loss(model: LanguageModel, batch: Any) -> float:
    return 0.0
