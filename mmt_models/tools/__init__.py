"""What the commands do with the engine and the models."""
