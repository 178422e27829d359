"""Attention in tiles, the loss in parts, and loading, against plain formulas."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxpar
from jaxpar import lm, models
from jaxpar._jaxpr import programs
from jaxpar.models import _attention, _decoder
from tests.lm import tiny
from tests.models import cudnn


def dense_attention(queries, keys, values, segments, look):
    keys, values = (jnp.repeat(x, queries.shape[1] // keys.shape[1], 1) for x in (keys, values))
    scores = queries @ keys.swapaxes(2, 3) * look.scale
    scores = look.cap * jnp.tanh(scores / look.cap) if look.cap else scores
    behind = np.subtract.outer(*[np.arange(segments.shape[1])] * 2)
    sees = (behind >= 0) & (behind < (look.window or 10**6)) & (segments[:, :, None] == segments[:, None])
    return jax.nn.softmax(jnp.where(sees[:, None], scores, -jnp.inf)) @ values


@pytest.mark.promise
@pytest.mark.parametrize(("length", "cap", "window"), [(41, None, None), (64, 2.0, 9), (57, None, 1), (50, None, 18)])
def test_attention_in_tiles_has_the_values_and_gradients_of_the_formula(monkeypatch, length, cap, window):
    monkeypatch.setattr(_attention, "_SCORES_PER_TOKEN", 4)
    rng, look = np.random.default_rng(length), models.Look(0.4, cap, window)
    arrays = [rng.normal(size=(2, heads, length, 6)).astype(np.float32) for heads in (4, 2, 2, 4)]
    segments = np.cumsum(rng.random((2, length)) < 0.05, 1)

    def both(attention):
        result, pullback = jax.vjp(lambda *x: attention(*x, segments, look), *arrays[:3])
        return result, *pullback(arrays[3])

    found, expected = jax.jit(lambda: (both(_attention.causal_attention), both(dense_attention)))()
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=2e-5)


def test_a_long_row_in_pieces_trains_as_a_whole_one_does(monkeypatch):
    tokens = np.random.default_rng(0).integers(0, 260, (4, 21), np.int32)

    def trained(**options):
        model = tiny.decoder(num_hidden_layers=1)
        trainer = jaxpar.Trainer(model, optax.sgd(0.1), loss, batch_size=4, quiet=True, **options)
        trainer.fit(tokens, steps=1)
        return np.concatenate([np.ravel(weight) for weight in trainer.state.params.values()])

    def loss(model, tokens):
        return lm.token_losses(model, tokens).mean(1)

    whole = trained(devices=1)
    monkeypatch.setattr(_decoder, "_LONGEST_WHOLE_ROW", 16)
    monkeypatch.setattr(_decoder, "_PIECE", 8)
    np.testing.assert_allclose(trained(devices=2, strategy="fsdp", accumulate=2, remat=True), whole, atol=1e-5)


def test_unpacked_rows_of_16_bits_go_to_cudnn_and_packed_ones_never(monkeypatch):
    kernels, look = cudnn.stand_in(monkeypatch), models.Look(0.2)
    arrays = [
        np.random.default_rng(n).normal(size=(2, heads, 6, 8)).astype(jnp.bfloat16) for n, heads in enumerate((4, 2, 2))
    ]
    ones = np.ones((2, 6), int)
    packed = jax.jit(lambda: _attention.causal_attention(*arrays, ones, look))()
    assert not kernels
    fused = jax.jit(lambda: _attention.causal_attention(*arrays, None, look))()
    assert kernels == ["forward"]
    np.testing.assert_allclose(np.float32(fused), np.float32(packed), atol=0.03)


@pytest.mark.promise
@pytest.mark.parametrize(
    ("family", "settings", "wanted"),
    [("llama", {"vocab_size": 258}, None), ("gemma2", {"final_logit_softcapping": 2.0}, [1, 4, 5]), ("qwen3", {}, [2])],
)
def test_token_losses_and_their_gradients_are_those_of_all_logits(family, settings, wanted):
    model = tiny.decoder(family, num_hidden_layers=1, **settings)
    rng, segments = np.random.default_rng(0), np.array([[1, 1, 1, 2, 2, 0, 0], [1, 2, 2, 2, 2, 2, 3]])
    tokens, weights = rng.integers(0, 258, segments.shape), rng.normal(size=segments.shape)
    tokens[0, 1:3] = 257, 194  # The last word, and one where two parts overlap.
    counts = np.array([[0, 1, 1, 0, 1, 0, 0], [0, 0, 1, 1, 1, 1, 0]])

    where = None if wanted is None else np.isin(np.arange(7), wanted) & np.ones((2, 1), bool)
    counts *= True if where is None else where

    def plain(model):
        logits = model(tokens, segments=segments)[:, :-1] / 0.7
        return (
            jnp.pad(optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]), ((0, 0), (1, 0))) * counts
        )

    def with_gradients(losses):
        return jax.jit(jax.grad(lambda model: (((x := losses(model)) * weights).sum(), x), has_aux=True))(model)

    found = with_gradients(lambda model: lm.token_losses(model, tokens, segments, where=where, temperature=0.7))
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(with_gradients(plain)), strict=True):
        np.testing.assert_allclose(one, other, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["decoder", "gpt2"])
def test_a_step_on_packed_rows_has_no_array_of_length_by_length_or_by_vocabulary(kind):
    length, vocabulary = 4096, 9000
    config = models.Gpt2Config(vocabulary, 0, length, 1, 8, 2, 8)
    model = (
        tiny.decoder(vocab_size=vocabulary)
        if kind == "decoder"
        else nnx.eval_shape(lambda: models.Gpt2(config, nnx.Rngs(0)))
    )
    row = np.ones((1, length), np.int32)
    program = jax.make_jaxpr(jax.grad(lambda model: lm.token_losses(model, row, row, row).sum()))(model)
    largest = max(x.aval.size for path in programs.walk(program.eqns) for x in path[-1].outvars)
    assert largest <= length * 2048 < length * min(length, vocabulary)


def test_weights_keep_their_type_and_merging_rounds_nothing(tmp_path):
    tokens, call = np.arange(12).reshape(2, 6), jax.jit(lambda model, tokens: model(tokens))
    model = models.load(tiny.folder_of(tmp_path / "base", dtype="bfloat16"))
    assert {x.dtype.name for x in jax.tree.leaves(model)} == {"bfloat16"}
    wide = models.load(tmp_path / "base", dtype="float32")
    assert {x.dtype.name for x in jax.tree.leaves(wide)} == {"float32"}
    np.testing.assert_allclose(call(model, tokens), before := call(wide, tokens), atol=1e-6)

    lm.lora(model, 2, alpha=0.01, targets=["q_proj", "down_proj"])
    adapted = call(tiny.with_random_adapters(model), tokens)
    assert 1e-3 < np.abs(adapted - before).max() < 0.1
    np.testing.assert_allclose(call(lm.without_adapters(model), tokens), before, atol=1e-6)
    models.save(model, tmp_path / "merged")
    lm.save_adapter(model, tmp_path / "adapter")
    for name in ("merged", "adapter"):
        np.testing.assert_allclose(call(models.load(tmp_path / name), tokens), adapted, atol=2e-5)
    assert lm.chat(tmp_path / "adapter").stop == (tiny.IM_END,)

    models.save(model, tmp_path / "small", dtype="bfloat16")
    assert {x.dtype.name for x in models.read_weights(tmp_path / "small").values()} == {"bfloat16"}
    with pytest.raises(jaxpar.InputError, match="holds a whole model"):
        lm.save_adapter(model, tmp_path / "base", overwrite=True)
    with pytest.raises(jaxpar.InputError, match="holds another model"):
        models.save(model, tmp_path / "adapter")
    with pytest.raises(jaxpar.InputError, match="has adapters already"):
        lm.lora(model, 2)
    lm.merge(model)
    lm.lora(model, 2)
    with pytest.raises(jaxpar.InputError, match="No folder holds the weights under"):
        lm.save_adapter(model, tmp_path / "wrong")


def test_an_unknown_setting_or_tensor_and_a_missing_one_are_refused_by_name(tmp_path):
    folder = tiny.folder_of(tmp_path / "base")
    model = models.load(folder)
    with pytest.raises(jaxpar.InputError, match="Did you mean 'q_proj'"):
        lm.lora(model, 2, targets=["qproj"])
    lm.lora(model, 2)
    lm.save_adapter(model, tmp_path / "adapter")
    adapters = models.read_weights(file := tmp_path / "adapter" / "adapter_model.safetensors")
    del adapters[lost := "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"]
    models.write_weights(file, adapters)
    with pytest.raises(jaxpar.InputError, match=lost):
        models.load(tmp_path / "adapter")

    tensors = models.read_weights(folder)
    models.write_weights(folder / "model.safetensors", tensors | {"model.layers.0.self_attn.sinks": np.ones(4)})
    with pytest.raises(jaxpar.InputError, match=r"unexpected \(layers.0.self_attn.sinks"):
        models.load(folder)
    config = json.loads((folder / "config.json").read_text())
    with pytest.raises(jaxpar.InputError, match="can't apply residual_multiplier"):
        models.DecoderConfig.read(config | {"residual_multiplier": 0.2})


PEAK = """
import re, sys, pathlib, jaxpar, jax, optax
jaxpar.init(cpu_devices=4)
def train(folder):
    model = jaxpar.models.load(folder)
    trainable = jaxpar.lm.lora(model, 1, targets="k_proj")
    return jaxpar.Trainer(model, optax.sgd(1), lambda m, b: 0, batch_size=4, strategy="fsdp", trainable=trainable)
def size(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
train(sys.argv[1])
before, trainer = size("VmRSS"), train(sys.argv[2])
large = [x for x in trainer.state.frozen.values() if x.size > 1e6]
print(size("VmHWM") - before, max(x.addressable_shards[0].data.size / x.size for x in large))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_weights_go_from_the_file_to_their_shards_with_no_copy_beside_them(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 16, "dtype": "bfloat16"}
    config = models.DecoderConfig.read({"model_type": "llama"} | tiny.SIZES | sizes)
    large = jax.tree.map(
        lambda x: np.ones(x.shape, x.dtype), nnx.eval_shape(lambda: models.Decoder(config, nnx.Rngs(0)))
    )
    models.save(large, tmp_path / "large")
    command = [sys.executable, "-c", PEAK, tiny.folder_of(tmp_path / "small"), tmp_path / "large"]
    grown, share = map(float, subprocess.check_output(command).split())
    assert share == 0.25 and grown < 1.4 * (tmp_path / "large" / "model.safetensors").stat().st_size
