"""Region-guided reports: a detector, two classifiers and GPT-2. For research, not for clinical use."""
