"""From a name or a path to batches. Start reading at `tasks.py`, which cuts a data set into tasks."""
