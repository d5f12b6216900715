"""Corpora, feature stores and runs, and the loops that train and decode a model."""
