"""Measures speed, memory and accuracy for the figures in `docs/results.md`."""
