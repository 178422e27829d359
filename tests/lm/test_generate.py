"""Generation against a loop that has no cache, and against itself on other devices and in other batches."""

import json

import jax
import numpy as np
import optax
import pytest

import jaxpar
from jaxpar import lm
from jaxpar.lm import _choices, _search
from tests.cluster import jobs
from tests.lm import tiny

PROMPTS = [np.random.default_rng(n).integers(0, 12, n).tolist() for n in (3, 1, 11, 7, 2)]


@pytest.fixture(scope="module")
def model():
    return tiny.decoder("gemma2", vocab_size=12, eos_token_id=None, sliding_window=4, tie_word_embeddings=False)


def test_greedy_text_is_that_of_a_loop_with_no_cache(model, monkeypatch):
    monkeypatch.setattr(_search, "_PAGE", 4)
    call, expected = jax.jit(lambda tokens: model(tokens[None])[0].argmax(-1)), []
    for prompt in PROMPTS:
        text = list(prompt)
        for _ in range(11):
            text.append(int(call(np.pad(text, (0, 22 - len(text))))[len(text) - 1]))
        expected.append(text[len(prompt) :])
    stop = [expected[0][4], expected[2][6]]
    cut = [text[: next((n + 1 for n, x in enumerate(text) if x in stop), None)] for text in expected]
    assert len(set(map(len, cut))) > 1
    assert lm.generate(model, PROMPTS, max_tokens=11, stop=stop, devices=1) == cut
    assert lm.generate(model, PROMPTS, max_tokens=11, devices=3, strategy="pmap") == expected


@pytest.mark.promise
def test_a_draw_depends_on_the_seed_and_the_prompts_place_alone(model):
    def draw(model=model, prompts=PROMPTS, seed=1, **options):
        return lm.generate(model, prompts, max_tokens=8, temperature=2, seed=seed, **options)

    texts = draw(devices=1)
    assert draw(devices=1, seed=2) != texts
    assert draw(prompts=[PROMPTS[2]] * 5, devices=1)[1] != draw(prompts=[PROMPTS[2]] * 5, devices=1)[2] == texts[2]
    assert draw(devices=4, strategy="fsdp", batch_size=2) == texts
    trainer = jaxpar.Trainer(
        model, optax.sgd(1), lambda model, batch: 0, batch_size=2, devices=2, exact=jaxpar.Exact(2)
    )
    assert draw(trainer) == texts


ON_HOSTS = """
import json, sys, jaxpar
jaxpar.init()
folder, prompts = sys.argv[1], json.loads(sys.argv[2])
texts = jaxpar.lm.generate(jaxpar.models.load(folder), prompts, max_tokens=8, temperature=2, seed=1, strategy="fsdp")
open(f"{folder}/{jaxpar.cluster.rank()}.txt", "w").write(json.dumps(texts))
"""


@pytest.mark.slow
def test_two_hosts_with_split_weights_both_get_the_texts_of_one_device(model, tmp_path):
    jaxpar.models.save(model, tmp_path)
    with jobs.Job([*jobs.launcher(2, 2), "-c", ON_HOSTS, tmp_path, json.dumps(PROMPTS)], tmp_path / "log") as job:
        assert job.finish() == 0, job.output
    expected = lm.generate(model, PROMPTS, max_tokens=8, temperature=2, seed=1, devices=1)
    assert [json.loads((tmp_path / f"{rank}.txt").read_text()) for rank in range(2)] == [expected] * 2


@pytest.mark.parametrize(("most", "share", "kept"), [(None, 1, 4), (3, 1, 3), (None, 0.75, 2), (3, 0.5, 1)])
def test_draws_follow_the_probabilities_of_the_kept_tokens(most, share, kept):
    chances, keys = np.array([0.05, 0.5, 0.15, 0.3]), jax.random.split(jax.random.key(0), 4000)
    found = jax.jit(_choices.drawn, static_argnums=(2, 3))(np.log(np.tile(chances, (4000, 1))), keys, most, share)
    expected = chances * (chances >= np.sort(chances)[-kept])
    np.testing.assert_allclose(np.bincount(found, minlength=4) / 4000, expected / expected.sum(), atol=0.025)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["Hello"], {}, "Prompt 0 must be a list of token ids"),
        ([1, 2], {}, "Prompt 0 must be a list of token ids"),
        ([[1], []], {}, "Prompt 1 is empty"),
        ([[12]], {}, "the model's end at 11"),
        ([[1]], {"temperature": -1}, "temperature must be at least 0"),
        ([[1]], {"temperature": 1, "beams": 2}, "never drawn"),
        ([[1]], {"stop": "."}, "stop must be a list of token ids"),
    ],
)
def test_bad_arguments_are_named(model, prompts, options, message):
    with pytest.raises(jaxpar.InputError, match=message):
        lm.generate(model, prompts, max_tokens=2, **options)
