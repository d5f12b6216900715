"""Experiments on mmt_models: tables of systems, trained and scored."""
