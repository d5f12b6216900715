"""The corpus, tokenizers, feature stores and batches."""
