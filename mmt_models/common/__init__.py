"""Errors, settings, files and devices. Nothing here knows of translation."""
