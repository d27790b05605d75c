"""Every named sweep, at full scale and as NAME:cpu."""

from clvit.sweeps import papers, recommended

SWEEPS = papers.SWEEPS | recommended.sweeps("") | recommended.sweeps(":cpu")
