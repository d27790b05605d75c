"""Writes a model for other programs to serve. Start reading at `exporting.py`."""
