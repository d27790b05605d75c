"""What a run measures on held-out images. No learner depends on any of it."""
