"""Runs a benchmark, from its config to its report. Start at `experiment.py`."""
