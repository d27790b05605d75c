"""Defines sets of runs: grids of config values, and named sweeps. Start at `jobs.py`."""
