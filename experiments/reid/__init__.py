"""Person re-identification: the "Bag of Tricks" strong baseline on Market-1501 or DukeMTMC-reID."""
