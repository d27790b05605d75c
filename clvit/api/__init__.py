"""The Python interface. Start reading at `model.py`."""
