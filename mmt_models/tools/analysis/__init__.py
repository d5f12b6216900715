"""Scores, significance, probes and routing weights."""
