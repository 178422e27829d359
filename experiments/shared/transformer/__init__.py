"""One set of transformer blocks for BERT, DistilBERT and GPT-2, with their pretrained weights and tokenizers."""
