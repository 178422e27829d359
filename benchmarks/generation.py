"""4-beam search against transformers' `generate`: DistilGPT-2 in float32 finishes sentences, every core for each.

A sentence ends at its full stop, so the model decides the lengths. Both sides must give the same tokens.
"""

import itertools
from collections.abc import Callable

import jax
import numpy as np

import jaxpar
from benchmarks.timing import Comparison, interleave
from jaxpar.lm import Search, Starts
from jaxpar.models import Gpt2, load, load_tokenizer

WEIGHTS = "distilbert/distilgpt2"
BEAMS, MAX_TOKENS, SLOTS = 4, 60, 16
PEER_BATCH_SIZE = 8
MOST_ROUNDS = 3  # A round takes most of a minute on two cores.

_SUBJECTS = (
    "The heart",
    "The left lung",
    "The patient",
    "The image",
    "The doctor",
    "The report",
    "A scan",
    "The spine",
)
_VERBS = ("is", "shows", "was not", "has", "appears to", "can", "and the", "in this")
PROMPTS = [f"{subject} {verb}" for subject, verb in itertools.product(_SUBJECTS, _VERBS)]


def generator(model: Gpt2, search: Search) -> Callable[[list[list[int]]], list[list[int]]]:
    """A function from prompts to their continuations, each up to its end token."""

    @jax.jit
    def continued(model: Gpt2, prompts: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
        return search(model, Starts.after(model, prompts, lengths))[:2]

    def generate(prompts: list[list[int]]) -> list[list[int]]:
        lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        padded = np.array([prompt + [0] * (lengths.max() - len(prompt)) for prompt in prompts], np.int32)
        found = jax.device_get(continued(model, padded, lengths))
        return [tokens[:length].tolist() for tokens, length in zip(*found, strict=True)]

    return generate


def run(rounds: int) -> list[Comparison]:
    from benchmarks.peers import generation_transformers

    jaxpar.init()
    tokenizer = load_tokenizer(WEIGHTS)
    prompts, full_stop = [tokenizer.encode(text).ids for text in PROMPTS], tokenizer.token_to_id(".")
    theirs = generation_transformers.generator(WEIGHTS, beams=BEAMS, end_token=full_stop, max_tokens=MAX_TOKENS)
    results: dict[str, list[list[int]]] = {}

    def contender(name: str, generate: Callable[[], list[list[int]]]) -> Callable[[], int]:
        def timed() -> int:
            results[name] = generate()
            return len(prompts)

        return timed

    with jax.default_device(jax.devices("cpu")[0]):  # The peer runs on the CPU too.
        ours = generator(load(WEIGHTS), Search((full_stop,), MAX_TOKENS, BEAMS, slots=SLOTS))
        runs = {
            "jaxpar": contender("jaxpar", lambda: ours(prompts)),
            "transformers": contender("transformers", lambda: theirs(prompts, PEER_BATCH_SIZE)),
        }
        comparison = interleave(
            "4-beam generation", runs, rounds=min(rounds, MOST_ROUNDS), target=2, unit="sentences/s"
        )
    if results["jaxpar"] != results["transformers"]:
        raise RuntimeError("jaxpar and transformers generated different tokens, so their rates can't be compared.")
    return [comparison]
