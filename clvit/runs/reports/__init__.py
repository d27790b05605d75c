"""Turns finished runs into tables, figures and a web page. Start at `page.py`."""
