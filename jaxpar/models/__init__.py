"""Today's decoders, GPT-2, BERT and ResNet as NNX modules, with PyTorch's weights in and out, and no PyTorch."""

from jaxpar.models._attention import Look, Softmax, capped, grouped, masked, mixed, through_cap
from jaxpar.models._bert import Bert, BertConfig
from jaxpar.models._blocks import (
    Block,
    BlockConfig,
    UnknownId,
    check_fits,
    fits_fused_kernel,
    fused_attention,
    has_fused_kernel,
    plain_attention,
    summed_outer,
)
from jaxpar.models._config import token_ids
from jaxpar.models._decoder import Decoder
from jaxpar.models._decoder_config import DecoderConfig
from jaxpar.models._files import Source, read_weights, write_weights
from jaxpar.models._folders import load, save, save_adapter
from jaxpar.models._gpt2 import Gpt2, Gpt2Config
from jaxpar.models._language import LanguageModel, Prefix, require_language_model
from jaxpar.models._lora import lora, merge, without_adapters
from jaxpar.models._pickles import read_pickle
from jaxpar.models._resnet import ConvNorm, ResNet, ResNetClassifier
from jaxpar.models._state_dicts import from_torch, to_torch
from jaxpar.models._tokenizer import load_tokenizer

__all__ = [
    "Bert",
    "BertConfig",
    "ConvNorm",
    "Decoder",
    "DecoderConfig",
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
