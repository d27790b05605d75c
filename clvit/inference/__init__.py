"""Runs a model without training it. Start at `backbone.py`, or at `evaluator.py` for a run."""
