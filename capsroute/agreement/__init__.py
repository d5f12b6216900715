"""Routing by agreement (Sabour et al. 2017)."""
