"""Training a model into a run folder, and translating with it."""
