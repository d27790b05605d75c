"""Measures speed, memory and accuracy for the figures in docs/. Start at `docs/speed.md`."""
