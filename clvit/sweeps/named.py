"""Every named sweep, at full scale and as NAME:cpu. The papers' also come as NAME:quick."""

from clvit.sweeps import papers, recommended

SWEEPS = papers.SWEEPS | recommended.sweeps("") | recommended.sweeps(":cpu")
