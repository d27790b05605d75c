"""Sets of runs: grids of config values, and the papers' tables by name."""
