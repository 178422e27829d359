"""The decoders, their adapters and generation against transformers and PEFT."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import jaxpar
from jaxpar import lm, models
from tests.lm import tiny
from tests.models.test_settings import random_model, refusals, transformers  # noqa: F401

pytestmark = pytest.mark.external

SIZES = tiny.SIZES | {"vocab_size": 40, "eos_token_id": 3, "max_position_embeddings": 64}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 50.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
FAMILIES = {
    "Llama": {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}},
    "Mistral": {"sliding_window": 5},
    "Qwen2": {"use_sliding_window": True, "tie_word_embeddings": True, "rope_parameters": YARN, **WINDOWS},
    "Qwen3": {},
    "Gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 5, **WINDOWS},
    "Gemma3": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "query_pre_attn_scalar": 5, **WINDOWS},
}
TOKENS = np.random.default_rng(0).integers(0, 40, (2, 20))


def saved(transformers, family, folder):  # noqa: F811
    random_model(transformers, f"{family}ForCausalLM", SIZES | FAMILIES[family]).save_pretrained(folder)
    return folder


def opened(folder):
    import torch
    from transformers import AutoModelForCausalLM

    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, found = AutoModelForCausalLM.from_pretrained(folder, **options)
    assert not any(found.values()), found
    return model


def logits_of(model, tokens=TOKENS):
    import torch

    return model(torch.tensor(tokens)).logits.detach().numpy()


@jax.jit
def ours(model, tokens=TOKENS, **packing):
    return model(tokens, **packing)


def close(found, expected, err_msg=""):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0, err_msg=err_msg)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_greedy_text_exports_and_adapters_agree(transformers, family, tmp_path):  # noqa: F811
    import peft
    import torch

    theirs, model = opened(saved(transformers, family, tmp_path / "base")), models.load(tmp_path / "base")
    close(ours(model), logits_of(theirs))

    rng = np.random.default_rng(1)
    documents = [rng.integers(0, 40, length) for length in (170, 1, 40, 70)]  # Longer than one tile.
    [row] = jaxpar.data.pack(documents, 300)
    packed = ours(model, **{name: values[None] for name, values in row.items()})[0]
    for segment in range(1, 5):
        own = row["segments"] == segment
        close(packed[own], logits_of(theirs, row["tokens"][own][None])[0])

    prompts = [rng.integers(0, 40, length).tolist() for length in (1, 9, 4)]
    expected = [
        theirs.generate(torch.tensor([x]), max_new_tokens=12, attention_mask=torch.ones(1, len(x))) for x in prompts
    ]
    found = lm.generate(model, prompts, max_tokens=12, devices=2)
    assert found == [text[0, len(x) :].tolist() for text, x in zip(expected, prompts, strict=True)]

    lm.lora(model, 3, alpha=5)
    adapted = ours(tiny.with_random_adapters(model))
    assert np.abs(adapted - logits_of(theirs)).max() > 0.1
    lm.save_adapter(model, tmp_path / "adapter")
    models.save(model, tmp_path / "merged")
    close(logits_of(opened(tmp_path / "merged")), adapted)
    with_peft = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", attn_implementation="eager")
    close(logits_of(with_peft), adapted)
    stored = models.read_weights(tmp_path / "adapter" / "adapter_model.safetensors")
    assert set(peft.get_peft_model_state_dict(with_peft)) == set(stored)


@pytest.mark.parametrize("has_first_names", [True, False])
def test_a_gemma_that_sees_images_gives_its_text_model(transformers, has_first_names, tmp_path, caplog):  # noqa: F811
    import peft

    seeing = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"text_config": SIZES | FAMILIES["Gemma3"], "vision_config": seeing | {"image_size": 8, "patch_size": 4}}
    config |= {"mm_tokens_per_image": 4, "eos_token_id": [3, 7]}
    whole = random_model(transformers, "Gemma3ForConditionalGeneration", config)
    whole.save_pretrained(tmp_path / "base", save_original_format=has_first_names)
    model = models.load(tmp_path / "base")
    assert "Only its text model is loaded" in caplog.text
    assert model.config == models.DecoderConfig.read(tmp_path / "base")
    assert model.outline.end_tokens == (3, 7)
    close(ours(model), logits_of(opened(tmp_path / "base")))

    lm.lora(model, 3)
    adapted = ours(tiny.with_random_adapters(model))
    models.save(model, tmp_path / "merged")
    close(logits_of(opened(tmp_path / "merged")), adapted)
    models.save(lm.without_adapters(model), tmp_path / "text")
    for name, base in (("adapter", None), ("for the text model", tmp_path / "text")):
        lm.save_adapter(model, tmp_path / name, base=base)
        with_peft = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / name, attn_implementation="eager")
        close(logits_of(with_peft), adapted)
        stored = models.read_weights(tmp_path / name / "adapter_model.safetensors")
        assert set(peft.get_peft_model_state_dict(with_peft)) == set(stored)
        close(ours(models.load(tmp_path / name)), adapted)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "use_rslora": True},
        {
            "target_modules": ["q_proj", "mlp.up_proj"],
            "rank_pattern": {"up_proj": 2},
            "alpha_pattern": {"1.*q_proj": 3},
        },
        {"target_modules": ["k_proj", "o_proj"], "layers_to_transform": [1], "lora_dropout": 0.1},
        {"target_modules": r".*self_attn\.\w+_proj", "exclude_modules": ["v_proj"]},
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"init_lora_weights": "pissa"},
    ],
)
def test_pefts_adapters_give_its_logits_and_go_back_or_are_refused(transformers, settings, tmp_path):  # noqa: F811
    import peft

    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "init_lora_weights": False} | settings)
    theirs = peft.get_peft_model(opened(saved(transformers, "Llama", tmp_path / "base")), config).eval()
    theirs.save_pretrained(tmp_path / "theirs")
    if len(settings) == 1:
        with pytest.raises(jaxpar.InputError, match="embed" if "target_modules" in settings else next(iter(settings))):
            models.load(tmp_path / "theirs")
        return
    close(ours(model := models.load(tmp_path / "theirs")), logits_of(theirs))
    lm.save_adapter(model, tmp_path / "ours")
    close(logits_of(peft.PeftModel.from_pretrained(opened(tmp_path / "base"), tmp_path / "ours")), logits_of(theirs))


OTHER_VALUES = {
    **dict.fromkeys(("hidden_act", "hidden_activation"), ("relu", "gelu", "tanh")),
    **dict.fromkeys(("bos_token_id", "pad_token_id", "chunk_size_feed_forward", "pretraining_tp"), (2,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), (None, 1.0)),
    **{"eos_token_id": ([3, 4],), "sliding_window": (None, 3), "use_bidirectional_attention": (True,)},
    **{"layer_types": (None, ["full_attention", "sliding_attention"]), "num_key_value_heads": (1,)},
    **{
        "transformers_version": ("4.0.0",),
        "dtype": ("bfloat16",),
        "architectures": (None,),
        "rope_parameters": (None,),
    },
    "return_dict": (True,),  # Without it, transformers' own models fail.
    **{"id2label": ({"0": "a"},), "label2id": ({"a": 0},), "problem_type": ("regression",)},
}
OLD_SCALINGS = [
    {"rope_type": "linear", "factor": 3.0},
    {"type": "dynamic", "factor": 2.0},
    YARN | {"beta_fast": 2, "beta_slow": 0.1, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5},
    YARN | {"attention_factor": 0.7},
]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_setting_gives_the_logits_of_transformers_or_is_refused(transformers, family, tmp_path):  # noqa: F811
    config = opened(saved(transformers, family, tmp_path)).config
    changes = [{"quantization_config": {"bits": 4}}, {"rope_scaling": {"rope_type": "longrope"}}]
    for name in (field.name for field in dataclasses.fields(config)):
        value = getattr(config, name)
        other = not value if isinstance(value, bool) else 0.3 if isinstance(value, float) else None
        changes += [{name: each} for each in OTHER_VALUES.get(name) or [value // 2 if other is None else other]]
    if family in ("Llama", "Gemma3"):
        older = {"rope_parameters": None, "rope_theta": 30.0} | (
            {"rope_local_base_freq": 7.0} if family != "Llama" else {}
        )
        changes += [older | {"rope_scaling": each} for each in OLD_SCALINGS[: 4 if family == "Llama" else 1]]
    changes += [{"layer_types": None, "sliding_window_pattern": 2}] * (family == "Gemma3")
    changes += [{"layer_types": None, "max_window_layers": 1}] * (family == "Qwen2")

    def theirs():
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, dtype="float32", attn_implementation="eager"
        )
        return logits_of(model)

    refused = refusals(tmp_path, "config.json", changes, lambda: ours(models.load(tmp_path)), theirs, close)
    assert {"quantization_config", "rope_scaling", "attention_dropout", "hidden_size"} <= refused
    assert refused.isdisjoint({"rope_parameters", "rms_norm_eps", "max_position_embeddings", "eos_token_id"})


def test_beams_and_several_stop_tokens_give_the_text_of_transformers(transformers, tmp_path):  # noqa: F811
    import torch

    theirs, prompts = opened(saved(transformers, "Mistral", tmp_path)), TOKENS[:, :7].tolist()
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, 11]}))
    options = {"max_new_tokens": 10, "num_beams": 3, "early_stopping": True, "eos_token_id": [5, 11]}
    expected = [theirs.generate(torch.tensor([x]), **options)[0, 7:].tolist() for x in prompts]
    assert lm.generate(models.load(tmp_path), prompts, max_tokens=10, beams=3, devices=1) == expected
