"""GPT-2, its conditioning on a region, and compiled greedy and beam search."""
