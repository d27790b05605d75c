"""What a run's scores add up to, and how they are shown."""
