"""All named sweeps. Most also exist as NAME:cpu, and the papers' and the league's as NAME:quick."""

from clvit.runs.sweeps import hc2d_readings, league, papers, recommended

SWEEPS = papers.SWEEPS | hc2d_readings.SWEEPS | recommended.sweeps("") | recommended.sweeps(":cpu")
SWEEPS |= league.SWEEPS
