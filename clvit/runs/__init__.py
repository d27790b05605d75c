"""A benchmark run, from its config to its report. Start reading at `experiment.py`."""
