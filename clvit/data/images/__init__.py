"""Turns an image file into pixels. Start reading at `decoder.py`."""
