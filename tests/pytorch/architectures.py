"""Unedited architectures of torchvision, timm and transformers, and one SGD step of each in jaxpar and in PyTorch.

`python -m pytest tests/pytorch/architectures.py` runs all of them. CI runs a few, in `test_wrap.py`.
"""

import copy

import jax
import numpy as np
import optax
import pytest

import jaxpar

torch = pytest.importorskip("torch")
ROWS = 5
rng = np.random.default_rng(0)


def floats(*shape):
    return rng.normal(size=(ROWS, *shape)).astype(np.float32)


def vision(name, size=32, **settings):
    def build():
        return pytest.importorskip("torchvision").models.get_model(name, **{"num_classes": 3} | settings)

    return build, {"x": floats(3, *np.broadcast_to(size, max(np.size(size), 2)))}


def timm(name, size=32, **settings):
    return lambda: pytest.importorskip("timm").create_model(name, num_classes=3, **settings), {
        "x": floats(3, size, size)
    }


SMALL = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
IDS = rng.integers(3, 40, (ROWS, 8))
TEXT = {"input_ids": IDS, "attention_mask": (np.arange(8) < rng.integers(4, 9, (ROWS, 1))).astype(np.int64)}
PAIR = TEXT | {"decoder_input_ids": IDS[:, ::-1][:, :5].copy()}
BOTH = {"vocab_size": 40, "d_model": 16, "max_position_embeddings": 16}
BOTH |= {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}
T5 = {"vocab_size": 40, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
PICTURE, PATCHES = {"pixel_values": floats(3, 32, 32)}, SMALL | {"image_size": 32, "patch_size": 8}
SOUND = SMALL | {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3), "num_conv_pos_embeddings": 4}
SOUND |= {"num_conv_pos_embedding_groups": 2, "apply_spec_augment": False, "layerdrop": 0.0}
WHISPER = BOTH | {"num_mel_bins": 6, "max_source_positions": 8, "pad_token_id": 0}
PYRAMID = {"num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16], "strides": [4, 2]}
PYRAMID |= {"patch_sizes": [7, 3], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2], "decoder_hidden_size": 8}
GROUPED = SMALL | {"num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0}


def hf(kind, settings, inputs=TEXT):
    def build():
        model = getattr(pytest.importorskip("transformers"), kind)
        return model(model.config_class(**settings)).train()

    return build, inputs


class Recurrent(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.words, self.layers = torch.nn.Embedding(40, 6), getattr(torch.nn, kind)(6, 5, 2, bidirectional=True)

    def forward(self, input_ids):
        return self.layers(self.words(input_ids.t()))[0].transpose(0, 1)


TINY_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}
FIRST = {
    "resnet18": vision("resnet18", 48),
    "squeezenet": vision("squeezenet1_1", 48),
    "alexnet": vision("alexnet", 64),
    "test_resnet": timm("test_resnet"),
    "test_efficientnet": timm("test_efficientnet", 64),
    "test_efficientnet_gn": timm("test_efficientnet_gn"),
    "test_convnext": timm("test_convnext"),
    "test_nfnet": timm("test_nfnet"),
    "test_byobnet": timm("test_byobnet", 64),
    "vit": timm("vit_tiny_patch16_224", **TINY_VIT),
    "swin": timm(
        "swin_tiny_patch4_window7_224", img_size=32, window_size=4, embed_dim=8, depths=(2, 1), num_heads=(2, 2)
    ),
    "bert": hf("BertForMaskedLM", SMALL),
    "roberta": hf("RobertaForSequenceClassification", SMALL),
    "distilbert": hf(
        "DistilBertForTokenClassification", {"vocab_size": 40, "dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 24}
    ),
    "gpt2": hf("GPT2LMHeadModel", SMALL),
    "llama": hf("LlamaForCausalLM", GROUPED),
    "gemma2": hf("Gemma2ForCausalLM", GROUPED),
    "t5": hf("T5ForConditionalGeneration", T5, PAIR),
    "bart": hf("BartForConditionalGeneration", BOTH, PAIR),
    "whisper": hf(
        "WhisperForConditionalGeneration", WHISPER, {"input_features": floats(6, 16), "decoder_input_ids": IDS}
    ),
    "wav2vec2": hf("Wav2Vec2ForCTC", SOUND, {"input_values": floats(120)}),
    "ast": hf(
        "ASTForAudioClassification", SMALL | {"num_mel_bins": 16, "max_length": 36}, {"input_values": floats(36, 16)}
    ),
    "hf_vit": hf("ViTForImageClassification", PATCHES, PICTURE),
    "segformer": hf("SegformerForSemanticSegmentation", PYRAMID, PICTURE),
    "beit_segmentation": hf(
        "BeitForSemanticSegmentation",
        PATCHES | {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4], "auxiliary_channels": 8},
        PICTURE,
    ),
    "rwkv": hf(
        "RwkvForCausalLM",
        {"vocab_size": 40, "hidden_size": 8, "num_hidden_layers": 2, "context_length": 8},
        {"input_ids": IDS[:, :4]},
    ),
    "mamba": hf(
        "MambaForCausalLM",
        {"vocab_size": 40, "hidden_size": 8, "num_hidden_layers": 1, "state_size": 4},
        {"input_ids": IDS[:, :4]},
    ),
    "lstm": (lambda: Recurrent("LSTM"), {"input_ids": IDS}),
    "transformer": (
        lambda: torch.nn.Transformer(8, 2, 1, 1, 12, batch_first=True),
        {"src": floats(6, 8), "tgt": floats(4, 8)},
    ),
    "clip_vision": hf("CLIPVisionModel", PATCHES, PICTURE),
    "albert": hf("AlbertForMaskedLM", SMALL | {"embedding_size": 8}),
    "opt": hf("OPTForCausalLM", SMALL | {"ffn_dim": 24, "word_embed_proj_dim": 16}),
}
MOE = GROUPED | {"num_local_experts": 2, "num_experts_per_tok": 1}
SECOND = {
    "vgg11": vision("vgg11"),
    "tv_vit": (
        lambda: pytest.importorskip("torchvision").models.VisionTransformer(32, 8, 1, 2, 16, 24, num_classes=3),
        {"x": floats(3, 32, 32)},
    ),
    "tv_densenet": (
        lambda: pytest.importorskip("torchvision").models.DenseNet(4, (1, 1), 8, num_classes=3),
        {"x": floats(3, 32, 32)},
    ),
    "tv_swin_v2": (
        lambda: pytest.importorskip("torchvision").models.SwinTransformer(
            [4, 4],
            8,
            [2],
            [2],
            [4, 4],
            num_classes=3,
            block=pytest.importorskip("torchvision").models.swin_transformer.SwinTransformerBlockV2,
        ),
        {"x": floats(3, 32, 32)},
    ),
    "test_mambaout": timm("test_mambaout"),
    "test_convnext2": timm("test_convnext2"),
    "test_efficientnet_evos": timm("test_efficientnet_evos"),
    "cait": timm("cait_xxs24_224", **TINY_VIT),
    "eva02": timm("eva02_tiny_patch14_224", **TINY_VIT),
    "xcit": timm("xcit_nano_12_p8_224", **TINY_VIT),
    "mixer": (lambda: pytest.importorskip("timm").models.MlpMixer(3, 32, 3, 8, 1, 16), {"x": floats(3, 32, 32)}),
    "poolformer": (
        lambda: pytest.importorskip("timm").models.MetaFormer(3, 3, depths=(1, 1), dims=(8, 16)),
        {"x": floats(3, 32, 32)},
    ),
    "deberta": hf(
        "DebertaV2ForSequenceClassification",
        SMALL | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "pooler_hidden_size": 16},
    ),
    "electra": hf("ElectraForPreTraining", SMALL | {"embedding_size": 8}),
    "mpnet": hf("MPNetForMaskedLM", SMALL),
    "modernbert": hf(
        "ModernBertForMaskedLM", SMALL | {"pad_token_id": 0, "num_hidden_layers": 2, "local_attention": 4}
    ),
    "convbert": hf("ConvBertForMaskedLM", SMALL | {"embedding_size": 16, "conv_kernel_size": 3}),
    "gpt_neox": hf("GPTNeoXForCausalLM", SMALL),
    "bloom": hf("BloomForCausalLM", {"vocab_size": 40, "hidden_size": 16, "n_layer": 1, "n_head": 2}),
    "phi3": hf("Phi3ForCausalLM", GROUPED),
    "qwen3": hf("Qwen3ForCausalLM", GROUPED),
    "mixtral": hf("MixtralForCausalLM", MOE),
    "marian": hf("MarianMTModel", BOTH | {"pad_token_id": 0, "decoder_start_token_id": 0}, PAIR),
    "speech2text": hf(
        "Speech2TextForConditionalGeneration",
        BOTH | {"input_feat_per_channel": 6, "conv_channels": 8, "max_source_positions": 16},
        {"input_features": floats(16, 6), "decoder_input_ids": IDS},
    ),
    "hubert": hf("HubertForSequenceClassification", SOUND, {"input_values": floats(120)}),
    "wavlm": hf("WavLMForCTC", SOUND, {"input_values": floats(120)}),
    "dinov2": hf("Dinov2ForImageClassification", PATCHES | {"image_size": 48}, PICTURE),
    "timesformer": hf(
        "TimesformerForVideoClassification", PATCHES | {"num_frames": 2}, {"pixel_values": floats(2, 3, 32, 32)}
    ),
    "glpn": hf("GLPNForDepthEstimation", PYRAMID, PICTURE),
    "yolos": hf(
        "YolosForObjectDetection", SMALL | {"image_size": [32, 32], "patch_size": 8, "num_detection_tokens": 3}, PICTURE
    ),
}
ARCHITECTURES = FIRST | SECOND


def without_dropout(module):
    """The two libraries draw other masks. `test_wrap.py` tests the draws."""
    for part in module.modules():
        for name, value in vars(part).items():
            if isinstance(value, float) and (name == "p" or "drop" in name):
                vars(part)[name] = 0.0
    return module


def first_output(result):
    return next(iter(result.values())) if hasattr(result, "values") and not torch.is_tensor(result) else result


def assert_same_step(name, devices=(1, 3)):
    """One step on a batch of 5 where 6 were asked for. PyTorch's float64 tells how much float32 may be off."""
    build, inputs = ARCHITECTURES[name]
    torch.manual_seed(0)
    module = without_dropout(build())
    model = jaxpar.pytorch.wrap(module)

    def in_pytorch(jitter):
        own = copy.deepcopy(module).train()
        for weight in own.parameters():
            weight.data *= 1 + jitter * torch.randn_like(weight)
        output = first_output(own(**{key: torch.tensor(x) for key, x in inputs.items()}))
        (loss := (output.flatten(1) + 1).sin().mean()).backward()
        torch.optim.SGD(own.parameters(), 0.1).step()
        return {key: x.double().numpy() for key, x in (own.state_dict() | {"loss": loss.detach()}).items()}

    def loss(model, batch):
        output = first_output(model(**batch))
        return jax.numpy.sin(output.reshape(len(output), -1) + 1)

    expected, shaken, start = in_pytorch(0), in_pytorch(2e-7), module.state_dict()
    for count in devices:
        trainer = jaxpar.Trainer(model, optax.sgd(0.1), loss, batch_size=6, devices=count, quiet=True)
        [history] = trainer.fit(inputs, epochs=1, shuffle=False)
        found = jaxpar.pytorch.state_dict(trainer.model)
        assert history["loss"] == pytest.approx(expected["loss"], abs=1e-4)
        assert list(found) == list(start) and any(not torch.equal(found[key], start[key]) for key in start)
        for key, ours in found.items():
            change = np.linalg.norm(expected[key] - start[key].double().numpy())
            rounding = 10 * np.linalg.norm(expected[key] - shaken[key]) + 1e-7
            assert np.linalg.norm(ours.double().numpy() - expected[key]) <= 1e-3 * change + rounding, key


@pytest.mark.external
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_step_is_that_of_pytorch(name):
    assert_same_step(name)
