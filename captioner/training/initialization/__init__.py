"""A new run's vocabulary and initial weights."""
