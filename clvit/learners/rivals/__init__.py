"""The published methods that clvit is compared with, one per file. Start at `lwf.py`."""
