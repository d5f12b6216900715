"""The built-in systems. Each file adds its own as a plug-in would, with public names alone."""

from importlib import import_module

# In the order in which `mmt list` shows them.
for name in ("dccn", "imagination", "deliberation"):
    import_module(f"{__name__}.{name}")
for name in ("latent", "latent_mmt", "trg_mul", "fusion_conv", "stochastic_attention", "huang"):
    import_module(f"{__name__}.{name}")
import_module(f"{__name__}.pretrained")
