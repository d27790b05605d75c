"""Runs a model without training it. Runs, `learn` and `predict` all come this way."""
