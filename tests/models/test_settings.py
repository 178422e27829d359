"""Each setting of a model, a tokenizer or an image processor gives what it gives in transformers, or is refused.

The settings are taken from transformers' own classes, so one that a later version adds fails here until it has a value.
"""

import dataclasses
import inspect
import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image

import jaxpar
from jaxpar import models

pytestmark = pytest.mark.external


@pytest.fixture(scope="module")
def transformers():
    pytest.importorskip("torch")
    library = pytest.importorskip("transformers")
    library.logging.disable_progress_bar()
    return library


def refusals(folder, file, changes, ours, theirs, compare):
    """Makes each change to a JSON file in turn, and compares the two results. Gives the keys that were refused."""
    path, refused = folder / file, set()
    original = json.loads(path.read_text()) if path.exists() else {}
    for change in [{}, *changes]:
        path.write_text(json.dumps(original | change))
        try:
            found = ours()
        except jaxpar.InputError:
            assert change
            refused.add(next(iter(change)))
        else:
            compare(found, theirs(), err_msg=str(change))
    path.write_text(json.dumps(original))
    return refused


def close(found, expected, err_msg):
    np.testing.assert_allclose(found, expected, atol=2e-5, rtol=1e-5, err_msg=err_msg)


OTHER_VALUES = {
    **dict.fromkeys(("hidden_act", "activation", "activation_function"), ("relu", "gelu_pytorch_tanh", "silu", "mish")),
    **dict.fromkeys(("num_attention_heads", "n_heads", "n_head", "num_hidden_layers", "n_layers", "n_layer"), (2,)),
    **dict.fromkeys(("bos_token_id", "pad_token_id", "n_inner", "chunk_size_feed_forward"), (1,)),
    **{"eos_token_id": (3, [3, 4]), "classifier_dropout": (0.3,), "problem_type": ("regression",)},
    **{"transformers_version": ("4.0.0",), "dtype": ("bfloat16",), "architectures": (None,)},
    **{"id2label": ({"0": "a", "1": "b"},), "label2id": ({"a": 0, "b": 1},)},
    **{"summary_type": ("last",), "summary_activation": ("tanh",), "layer_type": ("bottleneck",)},
    **{"hidden_sizes": ([4, 8, 16, 64],), "depths": ([1, 1, 1, 1],)},
}
# transformers reads these too, though they are no fields.
BEYOND_FIELDS = [{"is_causal": False}, {"is_causal": True}, {"quantization_config": {"quant_method": "bitsandbytes"}}]
SIZES = {"vocab_size": 30, "hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 3}
SIZES |= {"max_position_embeddings": 8}
RESNET = {"embedding_size": 4, "hidden_sizes": [4, 8, 16, 32], "depths": [1, 2, 1, 1], "layer_type": "basic"}


def changes_of(config):
    for name in (*(field.name for field in dataclasses.fields(config)), *config.attribute_map):
        value = getattr(config, name)
        if name in OTHER_VALUES:
            yield from ({name: other} for other in OTHER_VALUES[name])
        else:
            assert isinstance(value, int | float), f"Give {name} a value in OTHER_VALUES."
            yield {name: not value if isinstance(value, bool) else 0.3 if isinstance(value, float) else value // 2}


def random_model(transformers, kind, config):
    import torch

    torch.manual_seed(0)
    model = getattr(transformers, kind)(getattr(transformers, kind).config_class(**config)).eval()
    for weight in model.parameters():
        weight.data += (0.05 if "ResNet" in kind else 0.3) * torch.randn_like(weight)
    return model


def output_of(kind, folder, x):
    import torch

    model = kind.from_pretrained(folder, dtype=torch.float32, return_dict=True)
    x = torch.tensor(x)
    return model(x.permute(0, 3, 1, 2) if x.ndim == 4 else x)[0].detach().numpy()


def our_output(folder, x):
    model = models.load(folder)
    return _classify(model.backbone, model.head, x) if x.ndim == 4 else model(x)


@nnx.jit
def _classify(backbone, head, x):
    return head(backbone.pooled(x))


IMAGES = np.random.default_rng(0).normal(size=(1, 20, 20, 3)).astype(np.float32)


@pytest.mark.parametrize(
    ("kind", "config", "refused"),
    [
        (
            "BertForSequenceClassification",
            SIZES | {"intermediate_size": 8},
            "vocab_size hidden_size intermediate_size max_position_embeddings type_vocab_size hidden_act is_decoder "
            "add_cross_attention num_hidden_layers",
        ),
        (
            "DistilBertForSequenceClassification",
            SIZES | {"hidden_dim": 8},
            "vocab_size dim hidden_size hidden_dim max_position_embeddings activation n_layers num_hidden_layers",
        ),
        (
            "GPT2LMHeadModel",
            SIZES | {"eos_token_id": 2, "bos_token_id": 2},
            "vocab_size n_embd hidden_size n_inner n_positions max_position_embeddings activation_function "
            "scale_attn_weights scale_attn_by_inverse_layer_idx add_cross_attention tie_word_embeddings n_layer "
            "num_hidden_layers",
        ),
        (
            "ResNetForImageClassification",
            RESNET,
            "num_channels embedding_size hidden_sizes depths layer_type hidden_act downsample_in_first_stage "
            "downsample_in_bottleneck",
        ),
    ],
    ids=["bert", "distilbert", "gpt2", "resnet"],
)
def test_each_setting_of_a_model(transformers, tmp_path, kind, config, refused):
    model = random_model(transformers, kind, config)
    model.save_pretrained(tmp_path)
    x = IMAGES if "ResNet" in kind else np.array([[5, 1, 29, 0, 7]])
    changes = [*changes_of(model.config), *BEYOND_FIELDS, {"a_new_setting": 1}]

    found = refusals(
        tmp_path,
        "config.json",
        changes,
        lambda: our_output(tmp_path, x),
        lambda: output_of(type(model), tmp_path, x),
        close,
    )

    assert found == {*refused.split(), "is_encoder_decoder", "is_causal", "quantization_config", "a_new_setting"}


def test_each_setting_of_timm(transformers, tmp_path):
    """timm isn't installed. What loads must be the network that transformers makes of the same weights."""
    model = random_model(transformers, "ResNetForImageClassification", RESNET)
    model.save_pretrained(tmp_path / "theirs")
    expected = output_of(type(model), tmp_path / "theirs", IMAGES)
    models.write_weights(tmp_path / "model.safetensors", models.to_torch(models.load(tmp_path / "theirs")))
    layers = {"layers": RESNET["depths"]}
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18", "model_args": layers}))
    values = {"architecture": ["resnetblur18", "resnet50", "seresnet18"], "do_pooling": [False], "global_pool": ["max"]}
    values["model_args"] = [{}, *(layers | {key: 8} for key in ("output_stride", "act_layer", "drop_path_rate"))]
    values["pretrained_cfg"] = [{"crop_mode": "border"}, {"input_size": [3, 8, 16]}, {"label_offset": 1}]
    values |= {"initializer_range": [0.3], "output_hidden_states": [True], "return_dict": [False]}
    values = OTHER_VALUES | values | {"is_encoder_decoder": [True]}
    names = [field.name for field in dataclasses.fields(transformers.TimmWrapperConfig)]

    changes = [{name: value} for name in (*names, "global_pool", "pretrained_cfg") for value in values[name]]
    loaded = []

    def ours():
        loaded.append(our_output(tmp_path, IMAGES))
        return loaded[-1]

    found = refusals(tmp_path, "config.json", changes, ours, lambda: expected, close)

    assert found == {"architecture", "model_args", "global_pool", "pretrained_cfg", "is_encoder_decoder"}
    assert len(loaded) == 1 + sum(not found & set(change) for change in changes)


def pixels(image, view):
    """What a `Preprocessing` says that it does."""
    scaled = int(view.size / view.crop_fraction)
    sides = [scaled if view.squash else int(scaled * side / min(image.size)) for side in image.size]
    left, top = ((side - view.size) // 2 for side in sides)
    resized = np.asarray(image.resize(sides, Image.Resampling[view.interpolation.upper()]))
    return (resized[top : top + view.size, left : left + view.size] / 255 - view.mean) / view.std


@pytest.mark.parametrize("kind", ["ConvNext", "Bit", "ViT"])
def test_each_setting_of_an_image_processor_also_in_the_export(transformers, tmp_path, kind):
    from jaxpar.models._config import Config
    from jaxpar.models._resnet_files import _processor, _read_processor

    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 41, 3), dtype="u1"))
    square = {"height": 12, "width": 12}
    values = {"size": [384, 300, {"shortest_edge": 250}, {"height": 250, "width": 250}, square | {"width": 9}]}
    values |= {"crop_size": [12, square], "pad_size": [square], "resample": [0, 2], "rescale_factor": [1 / 127.5]}
    values |= {"image_mean": [0.1, [0.1, 0.2, 0.3]], "image_std": [[1, 2, 3]], "crop_pct": [0.6], "device": ["cpu"]}
    values |= {"data_format": ["channels_first"], "input_data_format": ["channels_last"], "return_tensors": ["np"]}
    values |= {"image_seq_length": [4]}
    names = {*transformers.ConvNextImageProcessorPil.valid_kwargs.__annotations__, "a_new_setting"}
    is_flag = lambda name: name.startswith(("do_", "default_to", "disable_", "a_new"))  # noqa: E731
    changes = [{name: value} for name in names for value in ((False, True) if is_flag(name) else values[name])]
    file = tmp_path / "preprocessor_config.json"
    file.write_text(
        json.dumps({"image_processor_type": f"{kind}ImageProcessor"} | ({"size": 16} if kind == "ConvNext" else {}))
    )

    def theirs(config):
        processor = getattr(transformers, config["image_processor_type"] + "Pil").from_dict(config)
        return np.asarray(processor(image, input_data_format=None).pixel_values[0]).transpose(1, 2, 0)

    def ours():
        view = _read_processor(Config(json.loads(file.read_text()), "a file"))
        close(pixels(image, view), theirs(json.loads(json.dumps(_processor(view)))), f"The export of {view}")
        return pixels(image, view)

    found = refusals(tmp_path, file.name, changes, ours, lambda: theirs(json.loads(file.read_text())), close)

    assert "a_new_setting" in found and not found & {"do_normalize", "do_rescale", "resample", "image_mean"}


WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] good Good góod film ##s 中 中中 ! <s> </s> a b".split()  # noqa: SIM905
PIECES = ["<|endoftext|>", "<s>", "</s>", *"Ġabgod<>[]|!sNEWnew", "ab", "Ġa", "go"]
TEXTS = ["Good góod films 中中! why", "ab a[MASK] [PAD]<|endoftext|> <s>b</s>", "a<new> <NEW>  b a <new>b [UNK]"]
NEW = {"content": "<new>", "lstrip": True, "rstrip": True, "normalized": False, "single_word": False}
TOKENIZER_VALUES = {
    **{name: [False, True] for name in ("do_lower_case", "tokenize_chinese_chars", "strip_accents")},
    **{name: [False, True] for name in ("add_prefix_space", "add_bos_token", "add_eos_token", "do_basic_tokenize")},
    **{name: [True] for name in ("split_special_tokens", "clean_up_tokenization_spaces", "a_new_setting")},
    **{"extra_special_tokens": [["<new>", "ab"], {"image_token": "<new>"}], "additional_special_tokens": [["<new>"]]},
    **{"errors": ["strict"], "never_split": [["films"]], "model_max_length": [3], "padding_side": ["left"]},
    **{"truncation_side": ["left"], "chat_template": ["{{ messages }}"], "model_input_names": [["input_ids"]]},
    "tokenizer_class": ["BertJapaneseTokenizer", "PreTrainedTokenizerFast", "DistilBertTokenizerFast"],
}


@pytest.mark.parametrize("has_json", [False, True])
@pytest.mark.parametrize("kind", ["Bert", "DistilBert", "GPT2"])
def test_each_setting_of_a_tokenizer(transformers, tmp_path, kind, has_json):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind.lower()}))
    vocabulary = list(dict.fromkeys(PIECES if kind == "GPT2" else WORDS))
    if kind == "GPT2":
        (tmp_path / "vocab.json").write_text(json.dumps({piece: n for n, piece in enumerate(vocabulary)}))
        (tmp_path / "merges.txt").write_text("#version: 0.2\na b\nĠ a\ng o\n", encoding="utf-8")
    else:
        (tmp_path / "vocab.txt").write_text("\n".join(vocabulary) + "\n", encoding="utf-8")
    if has_json:
        transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
        shutil.copy(tmp_path / "saved/tokenizer.json", tmp_path)
    theirs = getattr(transformers, f"{kind}Tokenizer")
    names = {name for base in theirs.__mro__[:2] for name in inspect.signature(base.__init__).parameters}
    names = names - {"self", "args", "kwargs", "vocab", "merges"} | set(TOKENIZER_VALUES)
    tokens = {name: ["<s>", "<new>", NEW | {"__type": "AddedToken"}] for name in theirs.SPECIAL_TOKENS_ATTRIBUTES}
    values = TOKENIZER_VALUES | tokens | {"added_tokens_decoder": [{len(vocabulary): NEW | {"special": False}}]}
    values["tokenizer_class"] = values["tokenizer_class"][: 2 if kind == "GPT2" else 3]
    if kind != "GPT2":
        values["unk_token"] = ["<s>"]  # WordPiece fails on one that isn't in its vocabulary.

    def our_ids():
        tokenizer = models.load_tokenizer(tmp_path)
        pair = tokenizer.encode(*TEXTS[:2])
        return [*(tokenizer.encode(text).ids for text in TEXTS), pair.ids, pair.type_ids]

    def their_ids():
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
        pair = tokenizer(*TEXTS[:2], return_token_type_ids=True)
        return [*(tokenizer(text).input_ids for text in TEXTS), pair.input_ids, pair.token_type_ids]

    def refused(file, changes):
        return refusals(tmp_path, file, changes, our_ids, their_ids, np.testing.assert_equal)

    found = refused("tokenizer_config.json", [{name: x} for name in sorted(names | set(values)) for x in values[name]])
    assert found - {"add_bos_token", "add_eos_token"} == {"tokenizer_class", "split_special_tokens", "a_new_setting"}
    older = [{"sep_token": "</s>"}, {"pad_token": NEW}, {"additional_special_tokens": ["<new>"]}]
    assert not refused("special_tokens_map.json", older)
    assert not refused("added_tokens.json", [{"<s>B": len(vocabulary) + 1, "<new>": len(vocabulary)}])


@pytest.mark.parametrize(
    ("kind", "tensor"),
    [
        ("BertForMaskedLM", "cls.predictions"),
        ("BertForTokenClassification", "classifier."),
        ("DistilBertForQuestionAnswering", "qa_outputs."),
        ("GPT2ForSequenceClassification", "score."),
        ("DistilBertModel", ".1."),
        ("GPT2Model", ".1."),
    ],
)
def test_the_head_of_another_task_and_layers_beyond_the_configs_are_named(transformers, tmp_path, caplog, kind, tensor):
    model = random_model(transformers, kind, SIZES | {"num_hidden_layers": 2})
    model.config.num_hidden_layers -= tensor == ".1."
    model.save_pretrained(tmp_path)
    jax.eval_shape(lambda: nnx.state(models.load(tmp_path)))
    assert any(tensor in record.getMessage() and record.name == "jaxpar" for record in caplog.records)
