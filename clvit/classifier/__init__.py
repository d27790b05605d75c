"""A saved model, and how it predicts. Start reading at `model.py`, and then `predictor.py`."""
