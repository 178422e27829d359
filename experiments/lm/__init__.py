"""Pre-trains or fine-tunes GPT-2 on mixed, packed text, optionally with LoRA."""
