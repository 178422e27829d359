"""Reinforcing the answers of a language model that your reward function likes best, by GRPO."""
