"""Changes a model without training it. Start reading at `forgetting.py`."""
