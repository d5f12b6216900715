"""Importing a model's file registers its systems."""

from mmt_models.models import transformer  # noqa: F401
