"""Runs phases and tasks, and knows no method."""
