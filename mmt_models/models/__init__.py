"""Importing a model's file registers its systems."""

from mmt_models.models import transformer

from mmt_models.systems import latent  # isort: skip

__all__ = ["latent", "transformer"]
