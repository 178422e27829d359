"""BERT and DistilBERT classification of sentences and pairs, in batches filled to a token budget."""
