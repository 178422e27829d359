"""A tiny checkpoint under the original's keys, and an image for it. This file imports nothing of the project.

`original_outputs.json` holds what RGRG's own code gave for them, with these sizes in place of its constants, on
PyTorch 1.12.1, torchvision 0.13 and transformers 4.19.2.
"""

import numpy as np

WIDTH, HEADS, LAYERS, TOKENS, POSITIONS, IMAGE_SIZE, MAX_LENGTH = 16, 2, 2, 13, 12, 128, 7
PIECES = ["Ġ.", "Ġ,", "Ġno", "Ġheart", "Ġlung", "Ġis", "Ġclear", "Ġ's", "s", "Ġa", "Ġleft", "Ġtube", "<|endoftext|>"]
DRAWN_BOX = [20, 30, 90, 75]


def image():
    """As large as the model's input, so that no scaling comes into it."""
    return np.random.RandomState(1).randint(0, 256, (8, 8)).repeat(16, 0).repeat(16, 1).astype(np.uint8)


def state_dict():
    rng, tensors = np.random.RandomState(10), {}

    def draw(name, *shape, mean=0.0, deviation=0.1):
        tensors[name] = rng.normal(mean, deviation, shape).astype(np.float32)

    def layer(name, *shape, gain=1.4, bias=True):
        draw(f"{name}.weight", *shape, deviation=gain * np.prod(shape[1:]) ** -0.5)
        if bias:
            draw(f"{name}.bias", shape[0])

    def conv_norm(conv, norm, outputs, inputs, side):
        layer(f"object_detector.backbone.{conv}", outputs, inputs, side, side, gain=1.1, bias=False)
        for end, mean in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            draw(f"object_detector.backbone.{norm}.{end}", outputs, mean=mean)
        tensors[f"object_detector.backbone.{norm}.num_batches_tracked"] = np.array(0, np.int64)

    conv_norm("0", "1", 4, 1, 7)
    for stage, (inputs, width) in enumerate([(4, 4), (4, 8), (8, 16), (16, 32)], 4):
        for block, first in ((f"{stage}.0", inputs), (f"{stage}.1", width)):
            conv_norm(f"{block}.conv1", f"{block}.bn1", width, first, 3)
            conv_norm(f"{block}.conv2", f"{block}.bn2", width, width, 3)
        if inputs != width:
            conv_norm(f"{stage}.0.downsample.0", f"{stage}.0.downsample.1", width, inputs, 1)
    layer("object_detector.rpn.head.conv.0.0", 32, 32, 3, 3)
    layer("object_detector.rpn.head.cls_logits", 160, 32, 1, 1)
    layer("object_detector.rpn.head.bbox_pred", 640, 32, 1, 1, gain=0.1)
    layer("object_detector.roi_heads.box_head.fc6", WIDTH, 32 * 8 * 8)
    layer("object_detector.roi_heads.box_head.fc7", WIDTH, WIDTH)
    layer("object_detector.roi_heads.box_predictor.cls_score", 30, WIDTH, gain=0.7)
    layer("object_detector.roi_heads.box_predictor.bbox_pred", 120, WIDTH, gain=0.3)
    layer("object_detector.roi_heads.dim_reduction", WIDTH, 32)
    for name, positive_weight in (("selection", 2.2), ("abnormal", 6.0)):
        for number, shape in ((0, (512, WIDTH)), (2, (128, 512)), (4, (1, 128))):
            layer(f"binary_classifier_region_{name}.classifier.{number}", *shape)
        tensors[f"binary_classifier_region_{name}.loss_fn.pos_weight"] = np.float32([positive_weight])
    for number in (0, 2):
        layer(f"language_model.feature_space_transformation_nn.{number}", WIDTH, WIDTH)

    def shared(name, short, shape=None, value=None, **spread):
        draw(f"language_model.{short}", *(shape or ()), **spread)
        value = tensors[f"language_model.{short}"] if value is None else value
        for key in (short, f"gpt.{name}", f"gpt_with_lm_head.transformer.{name}"):
            tensors[f"language_model.{key}"] = value

    def shared_layer(name, short, shape, **spread):
        shared(f"{name}.weight", f"{short}.weight", shape, **spread)
        shared(f"{name}.bias", f"{short}.bias", shape[-1:])

    shared("wte.weight", "wte.weight", (TOKENS, WIDTH), deviation=0.4)
    shared("wpe.weight", "wpe.weight", (POSITIONS, WIDTH), deviation=0.4)
    shared_layer("ln_f", "final_layernorm", (WIDTH,), deviation=1)
    for head in ("lm_head", "gpt_with_lm_head.lm_head"):
        tensors[f"language_model.{head}.weight"] = tensors["language_model.wte.weight"]
    for number in range(LAYERS):
        name, short = f"h.{number}", f"gpt2_blocks.{number}"
        shared_layer(f"{name}.ln_1", f"{short}.0", (WIDTH,), mean=1)
        shared_layer(f"{name}.ln_2", f"{short}.2", (WIDTH,), mean=1)
        for part, outputs in (("c_attn", 3 * WIDTH), ("c_proj", WIDTH), ("uk", WIDTH), ("uv", WIDTH)):
            shared_layer(f"{name}.attn.{part}", f"{short}.1.{part}", (WIDTH, outputs), deviation=0.2)
        shared_layer(f"{name}.mlp.c_fc", f"{short}.3.c_fc", (WIDTH, 4 * WIDTH), deviation=0.2)
        shared_layer(f"{name}.mlp.c_proj", f"{short}.3.c_proj", (4 * WIDTH, WIDTH), deviation=0.2)
        shared(f"{name}.attn.causal_mask", f"{short}.1.causal_mask", value=np.tri(1024, dtype=np.uint8)[None, None])
        shared(f"{name}.attn.mask_out_value", f"{short}.1.mask_out_value", value=np.array(-1e4, np.float32))
    return tensors
