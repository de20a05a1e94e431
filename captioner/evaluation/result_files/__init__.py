"""Evaluation directories: their files, their manifest, and whether their scores are up to date."""
