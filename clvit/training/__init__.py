"""Runs training phases and tasks on the devices, for any method. Start at `phase.py`."""
