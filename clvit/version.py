"""The release's number. The package and its build both read it here."""

__version__ = "0.1.0"
