"""What language models need besides a trainer: chat data, the loss of each token, LoRA and generation."""

from jaxpar.lm._chat import Chat, chat
from jaxpar.lm._generate import end_tokens, generate, steps_of_generate
from jaxpar.lm._losses import token_losses
from jaxpar.lm._search import Search, Starts
from jaxpar.models import lora, merge, save_adapter, without_adapters

__all__ = [
    "Chat",
    "Search",
    "Starts",
    "chat",
    "end_tokens",
    "generate",
    "lora",
    "merge",
    "save_adapter",
    "token_losses",
    "without_adapters",
]
