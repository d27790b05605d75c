"""Adds labelled images to a model. Start reading at `pipeline.py`."""
