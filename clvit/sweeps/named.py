"""Every named sweep. Most also come as NAME:cpu, and the papers' as NAME:quick."""

from clvit.sweeps import hc2d_readings, papers, recommended

SWEEPS = papers.SWEEPS | hc2d_readings.SWEEPS | recommended.sweeps("") | recommended.sweeps(":cpu")
