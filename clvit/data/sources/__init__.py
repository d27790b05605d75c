"""Finds labelled images in folders, tables, archives and tfds. Start reading at `reader.py`."""
