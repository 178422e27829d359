"""ResNet, BERT, DistilBERT and GPT-2 as NNX modules, with PyTorch's weights in and out. None of it needs PyTorch."""

from jaxpar.models._bert import Bert, BertConfig
from jaxpar.models._blocks import (
    Block,
    BlockConfig,
    UnknownId,
    check_fits,
    fused_attention,
    has_fused_kernel,
    plain_attention,
)
from jaxpar.models._files import read_weights, write_weights
from jaxpar.models._folders import load, save
from jaxpar.models._gpt2 import Gpt2, Gpt2Config, Prefix
from jaxpar.models._pickles import read_pickle
from jaxpar.models._resnet import ConvNorm, ResNet, ResNetClassifier
from jaxpar.models._state_dicts import from_torch, to_torch
from jaxpar.models._tokenizer import load_tokenizer

__all__ = [
    "Bert",
    "BertConfig",
    "ConvNorm",
    "Gpt2",
    "Gpt2Config",
    "Prefix",
    "ResNet",
    "ResNetClassifier",
    "from_torch",
    "load",
    "load_tokenizer",
    "read_pickle",
    "read_weights",
    "save",
    "to_torch",
    "write_weights",
]
