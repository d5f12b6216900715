"""A frozen translator of Hugging Face, with small adapters that read the picture."""
