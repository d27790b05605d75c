"""Measures and pictures of attention on held-out images, for reports. Start at `drift.py`."""
