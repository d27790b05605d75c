"""Speed and memory, measured. See `docs/speed.md`."""
