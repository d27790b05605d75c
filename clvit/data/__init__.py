"""From a name or a path to batches. Start at `tasks.py`, which cuts a data set into tasks."""
