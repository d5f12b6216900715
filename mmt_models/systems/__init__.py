"""The papers' systems. Each file adds its own as a plug-in would, with public names alone."""

from mmt_models.systems import dccn, latent

__all__ = ["dccn", "latent"]
