"""`clvit check`: whether this machine computes rightly, and how long a run would take on it."""
