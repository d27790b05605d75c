"""`clvit check`: tests a machine's numerics and speed. Start at `comparisons.py`."""
